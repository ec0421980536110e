//! Fetching chosen experts before a run needs them.

use std::path::Path;

use deltafin_hub::check_space;
use deltafin_storage::internal::{Meter, Remote, in_parallel};
use deltafin_storage::store::{self, StoreWriter};
use deltafin_storage::{Error, ExpertSpec, OpenOptions, Progress, Result, Upstream, Weights};

use crate::transfer::Transfer;
use crate::units::Unit;

/// The experts of the model in `dir`, and those of them, as (layer, expert), that are not on disk.
pub fn missing_experts(
    dir: &Path,
    options: &OpenOptions,
) -> Result<(ExpertSpec, Vec<(usize, usize)>)> {
    let offline = options.clone().offline();
    let weights = Weights::open(dir, &offline)?;
    let spec = ExpertSpec::in_folder(weights.meta_dir())?;
    let source = weights.experts(&spec)?;
    let missing = spec.ids().filter(|&(l, e)| matches!(source.locate(l, e), Ok(None))).collect();
    Ok((spec, missing))
}

/// Downloads those of `experts`, each a (layer, expert), that the store or upstream install in `dir`
/// lacks, and returns how many that was. A store's disk budget cuts the list short, so put the most
/// wanted first.
pub fn fetch_experts(
    dir: &Path,
    options: &OpenOptions,
    experts: &[(usize, usize)],
    workers: usize,
    progress: Progress,
) -> Result<usize> {
    if !store::is_store(dir) {
        return Upstream::open(dir, options)?.fetch_experts(experts, workers, progress);
    }
    let store = StoreWriter::open(dir)?;
    let (status, contents) = (store.status(), store.contents());
    let (Some(hub), Some(origin)) = (options.given_hub(), &status.origin) else {
        return Err(Error::Invalid(format!(
            "{} does not say where its experts can be downloaded, or there is no hub",
            dir.display()
        )));
    };
    let cost = |&(layer, expert): &(usize, usize)| store.expert_disk_bytes(layer, expert);
    let present = contents.spec.ids().filter(|&(layer, expert)| store.has_expert(layer, expert));
    let held: u64 = present.map(|id| cost(&id)).sum::<Result<_>>()?;
    let budget = status.budget.unwrap_or(u64::MAX);

    let (mut units, mut seen, mut added) = (Vec::new(), std::collections::HashSet::new(), 0);
    for id in experts.iter().filter(|&&id| !store.has_expert(id.0, id.1) && seen.insert(id)) {
        if held + added + cost(id)? > budget {
            break;
        }
        added += cost(id)?;
        units.push(Unit::Expert(id.0, id.1));
    }
    let all: u64 = status.drives.iter().map(|drive| drive.expert_bytes).sum();
    for drive in &status.drives {
        let share = (added as f64 * drive.expert_bytes as f64 / all as f64) as u64;
        if drive.limit.is_some_and(|limit| drive.used + share > limit) {
            let dir = drive.dir.display();
            return Err(Error::NoRoom(format!("{dir} would pass its limit; fetch fewer experts")));
        }
        check_space(&drive.folder, share)?;
    }

    let remote = Remote::new(hub.repo(&origin.repo, &origin.revision)?, contents.shards());
    let transfer = Transfer::new(&store, &remote, workers)?;
    store.favour(experts)?;
    let meter = Meter::new((units.len() * contents.spec.expert_bytes()) as u64, progress);
    in_parallel(&transfer.batches(&units)?, workers, |batch| {
        transfer.run(batch, &|n| meter.add(n))
    })?;
    store.flush()?;
    Ok(units.len())
}
