//! `deltafin setup`: downloads a model into a store, or completes the install that is there.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use deltafin_hub::KIMI_K3;
use deltafin_storage::{
    Upstream,
    install::{self, Drafter, Extent, Setup, SetupOptions},
    store::{self, DriveOptions, Status, StoreOptions},
};

use super::{
    drafters,
    pack::{CopyArgs, parse_drive},
};
use crate::{
    care, compat, hub,
    location::{self, ModelArgs},
    size,
    terminal::{self, progress::Bar},
};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Download everything [default: if it fits]
    #[arg(long, conflicts_with_all = ["stream", "disk_budget"])]
    full: bool,

    /// Download the spine now, and each expert when it is first used
    #[arg(long)]
    stream: bool,

    /// The most disk for the experts of a streamed install, such as 500G; implies --stream
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    disk_budget: Option<u64>,

    /// The repository on the hub [default: moonshotai/Kimi-K3, or the one that the store is from]
    #[arg(long, value_name = "OWNER/NAME")]
    repo: Option<String>,

    /// A branch, tag or commit [default: Kimi K3's pinned commit, else main]
    #[arg(long)]
    revision: Option<String>,

    /// A folder on another drive, and perhaps the most to put there. May be repeated
    #[arg(long = "drive", value_name = "DIR[=SIZE]", value_parser = parse_drive)]
    drives: Vec<DriveOptions>,

    #[command(flatten)]
    copies: CopyArgs,

    /// Leave out DSpark, the drafter that comes with Kimi K3 (7.1 GB)
    #[arg(long)]
    no_dspark: bool,

    /// Add the two Qwen3 drafters (4.6 GB)
    #[arg(long)]
    include_qwen: bool,

    /// Show the plan, and write nothing
    #[arg(long, alias = "check")]
    dry_run: bool,

    #[command(flatten)]
    workers: Workers,

    /// The same as --model DIR
    #[arg(long, value_name = "DIR", conflicts_with = "model")]
    out: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
}

#[derive(clap::Args, Clone, Copy)]
pub(crate) struct Workers {
    /// Connections to download over, from 1 to 64
    #[arg(long = "workers", value_name = "N", default_value_t = 8)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64), hide_possible_values = true)]
    count: u8,
}

impl From<Workers> for usize {
    fn from(workers: Workers) -> Self {
        workers.count.into()
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    if args.model.names_starter() {
        if args.dry_run {
            return outln!("The starter goes into the Hugging Face cache, unless it is there.");
        }
        return outln!("The starter is in {}.", args.model.locate()?.dir.display());
    }
    let named = args.out.or_else(|| args.model.named_folder());
    let is_named = named.is_some();
    let dir = match (&args.repo, named) {
        (_, Some(dir)) => dir,
        // Only Kimi K3 may go where Kimi K3 is looked for.
        (Some(repo), None) if repo != KIMI_K3.id => {
            location::data_dir()?.join(repo.replace('/', "--"))
        }
        _ => args.model.k3_root()?,
    };
    let shapes_a_store = !args.drives.is_empty()
        || args.copies.copies.is_some()
        || args.copies.spare.is_some()
        || args.disk_budget.is_some();
    if shapes_a_store && !store::is_store(&dir) && Upstream::is_at(&dir) {
        bail!(
            "{} is an upstream install, and --drive, --copies, --spare and --disk-budget are for \
             stores; make a store of it with `deltafin pack`",
            dir.display()
        );
    }
    let wants_k3 =
        args.repo.as_ref().is_none_or(|repo| repo == KIMI_K3.id) && args.revision.is_none();
    if wants_k3
        && !dir.exists()
        && let Some(cached) = location::cached_k3()
    {
        let (from, to) = (terminal::quoted(&cached), terminal::quoted(&dir));
        let news = format!(
            "Kimi K3 is in the Hugging Face cache already, and runs from there.\n\
             `deltafin pack {from} --out {to}` makes a store of it without a download."
        );
        if !is_named && !shapes_a_store {
            return outln!("{news}\n`deltafin setup-dspark` adds its drafter.");
        }
        say!("{news}");
    }
    let mut job = Job::new(&dir, args.workers.into());
    job.store = args.drives.into_iter().fold(job.store, StoreOptions::drive);
    job.store = args.copies.copies.into_iter().fold(job.store, StoreOptions::copies);
    job.store = job.store.allow_same_disk(args.copies.allow_same_disk);
    job.store = args.copies.spare.into_iter().fold(job.store, StoreOptions::spare);
    job.store = args.copies.usage(&dir)?.into_iter().fold(job.store, StoreOptions::usage);
    let streams = args.stream || args.disk_budget.is_some();
    job.extent = args.full.then_some(Extent::Full).or(streams.then_some(Extent::Stream));
    (job.repo, job.revision, job.budget) = (args.repo, args.revision, args.disk_budget);
    (job.dspark, job.qwen, job.dry_run) = (!args.no_dspark, args.include_qwen, args.dry_run);
    job.run()
}

/// What to install where. Upstream's download commands are variations of it.
pub(crate) struct Job {
    dir: PathBuf,
    store: StoreOptions,
    workers: usize,
    repo: Option<String>,
    revision: Option<String>,
    budget: Option<u64>,
    dspark: bool,
    qwen: bool,
    pub(crate) extent: Option<Extent>,
    pub(crate) dry_run: bool,
    /// Stops once the configuration and the tokenizer are there.
    pub(crate) meta_only: bool,
}

impl Job {
    /// Kimi K3 without drafters, or the rest of what `dir` has.
    pub(crate) fn new(dir: &Path, workers: usize) -> Self {
        Self {
            dir: dir.to_owned(),
            store: StoreOptions::new(dir),
            workers,
            repo: None,
            revision: None,
            budget: None,
            dspark: false,
            qwen: false,
            extent: None,
            dry_run: false,
            meta_only: false,
        }
    }

    pub(crate) fn run(&self) -> Result<()> {
        let status = store::status(&self.dir).ok();
        if status.is_none() && Upstream::is_at(&self.dir) {
            return self.complete_upstream();
        }
        if !store::is_store(&self.dir) && self.dir.join("config.json").exists() {
            bail!(
                "{} holds a checkpoint already; run it in place with --model, make a store of it \
                 with `deltafin pack`, or name an empty folder",
                self.dir.display()
            );
        }
        let origin = status.as_ref().and_then(|status| status.origin.as_ref());
        let id = self.repo.as_ref().or(origin.map(|o| &o.repo)).map_or(KIMI_K3.id, |id| id);
        // A branch may move during a download that takes days.
        let begun = origin.filter(|origin| origin.repo == id).map(|origin| &origin.revision);
        let usual = if id == KIMI_K3.id { KIMI_K3.commit } else { "main" };
        let revision = self.revision.as_ref().or(begun).map_or(usual, |revision| revision);

        // A store that was packed from a checkpoint does not say where it is from.
        let is_packed = origin.is_none() && status.as_ref().is_some_and(is_complete);
        if is_packed && self.repo.is_none() && self.revision.is_none() {
            self.tell(&format!("{} is complete already.", self.dir.display()))?;
            return self.add_drafters(holds_kimi_k3(&self.dir));
        }
        let is_done = begun.is_some_and(|begun| begun == revision)
            && status.as_ref().is_some_and(|status| is_complete(status) && status.checked);
        let repo = if is_done { hub::connect() } else { hub::online() }?.repo(id, revision)?;
        if let Some(begun) = begun.filter(|&begun| begun != repo.commit()) {
            bail!(
                "{} holds {id} at {begun}, not at {}; leave --revision out to go on with that, or \
                 name another folder",
                self.dir.display(),
                repo.commit()
            );
        }
        let drafters = self.drafters(id == KIMI_K3.id);
        let extra = drafters.iter().map(|d| d.missing_bytes(&d.dir(&self.dir))).sum();
        let options = SetupOptions::new(self.store.clone().reserve(extra)).workers(self.workers);
        let options = self.extent.into_iter().fold(options, SetupOptions::extent);
        let options = self.budget.into_iter().fold(options, SetupOptions::disk_budget);
        say!("Looking at {id} at {}.", repo.commit());
        let setup = Setup::new(&repo, &options)?;
        self.describe(&setup)?;
        if !self.dry_run {
            self.download(setup)?;
        }
        self.add_drafters(id == KIMI_K3.id)
    }

    fn describe(&self, setup: &Setup) -> Result<()> {
        if let Some(why) = setup.shortage() {
            self.tell(&format!("The whole model does not fit, so it will be streamed: {why}."))?;
        }
        let (status, evicted) = (setup.plan().status(), setup.plan().evicted_bytes());
        if evicted > 0 {
            let bytes = size::human(evicted);
            self.tell(&format!(
                "To drop: {bytes} of the experts used longest ago, for the budget."
            ))?;
        } else if self.budget.is_some() && status.finished && !status.sparse {
            tracing::warn!("the store is complete, and stays so; --disk-budget has no effect");
        }
        let what = match setup.extent() {
            Extent::Stream => "the spine; each expert follows when it is first used",
            _ => "the whole model",
        };
        let bytes = size::human(setup.plan().missing_bytes());
        self.tell(&format!("To download: {bytes}, for {what}.\n{}", setup.plan()))
    }

    fn download(&self, setup: Setup) -> Result<()> {
        let (extent, is_long) = (setup.extent(), setup.plan().missing_bytes() > 0);
        let download = setup.start()?;
        download.status().drives.iter().for_each(|drive| care::shield(&drive.folder));
        if self.meta_only {
            return outln!("The configuration and tokenizer are in {}.", self.dir.display());
        }
        care::stay_awake();
        if is_long {
            say!("You can stop at any time; the same command goes on from there.");
        }
        let (downloading, checking) = (Bar::long("Downloading"), Bar::long("Checking"));
        download
            .run(&|done, all| downloading.set(done, all), &|done, all| checking.set(done, all))?;
        drop((downloading, checking));

        let dir = terminal::quoted(&self.dir);
        outln!("Installed. Run it with `deltafin --model {dir}`.")?;
        if extent == Extent::Stream && store::status(&self.dir)?.sparse {
            outln!("`deltafin setup --full --model {dir}` downloads the rest, and checks it all.")?;
        }
        Ok(())
    }

    /// What an upstream install has is never downloaded again, and never changed.
    fn complete_upstream(&self) -> Result<()> {
        let dir = self.dir.display();
        if self.revision.is_some() || self.repo.as_ref().is_some_and(|repo| repo != KIMI_K3.id) {
            bail!(
                "{dir} is an upstream install; name another folder with --model for another model"
            );
        }
        let install = Upstream::open(&self.dir, &compat::open_options())?;
        let (spine, mut experts) = (install.missing_spine_bytes(), install.missing_experts()?);
        self.tell(&format!(
            "{dir} is an upstream install, which runs in place. It lacks {} experts and {} of its \
             spine.\n`deltafin pack` would make a store of it, with checksums and on several drives.",
            experts.len(),
            size::human(spine)
        ))?;
        // It may be a streamed install by choice, or have its other experts on an unplugged drive.
        if self.extent != Some(Extent::Full) && !experts.is_empty() {
            self.tell("Missing experts are fetched on first use, or all at once with --full.")?;
            experts.clear();
        }
        if !self.dry_run && !self.meta_only && (spine > 0 || !experts.is_empty()) {
            let online = compat::open_options().hub(hub::online()?);
            care::stay_awake();
            let bar = Bar::long("Downloading");
            let progress = |done, total| bar.set(done, total);
            Upstream::open(&self.dir, &online)?.fetch_spine(self.workers, &progress)?;
            install::fetch_experts(&self.dir, &online, &experts, self.workers, &progress)?;
        }
        self.add_drafters(holds_kimi_k3(&self.dir))
    }

    /// DSpark reads Kimi K3's hidden states, so it is of no use to another model.
    fn drafters(&self, is_kimi_k3: bool) -> Vec<Drafter> {
        let dspark = (self.dspark && is_kimi_k3).then_some(Drafter::DSPARK);
        dspark.into_iter().chain(Drafter::QWEN.into_iter().filter(|_| self.qwen)).collect()
    }

    fn add_drafters(&self, is_kimi_k3: bool) -> Result<()> {
        self.drafters(is_kimi_k3).into_iter().try_for_each(|drafter| {
            let dir = drafter.dir(&self.dir);
            if self.dry_run {
                let bytes = size::human(drafter.missing_bytes(&dir));
                return outln!(
                    "To download: {bytes}, for {} in {}.",
                    drafter.name(),
                    dir.display()
                );
            }
            drafters::install(drafter, &dir).context("the model is ready, but a drafter is not")
        })
    }

    /// The plan is the result of a dry run, and otherwise only news.
    fn tell(&self, text: &str) -> Result<()> {
        if self.dry_run {
            return outln!("{text}");
        }
        say!("{text}");
        Ok(())
    }
}

fn is_complete(status: &Status) -> bool {
    status.finished && status.experts_present == status.experts
}

fn holds_kimi_k3(dir: &Path) -> bool {
    let config = KIMI_K3.files().into_iter().find(|file| file.name == "config.json");
    let meta = deltafin_storage::meta_dir(dir).ok();
    config.zip(meta).is_some_and(|(config, meta)| config.is_intact_at(&meta.join(&config.name)))
}
