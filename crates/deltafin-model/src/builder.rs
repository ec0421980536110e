//! Opening a model: check it, plan its memory, then load its spine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_kernels::{Backend, Gpu, Isa};
use deltafin_storage::cache::{CacheOptions, ExpertCache, ExpertSource};
use deltafin_storage::{Encoding, OpenOptions, Weights};
use deltafin_text::Tokenizer;

use crate::card_cache::CardCache;
use crate::catalog::Catalog;
use crate::config::ConfigFile;
use crate::conveyor::Card;
use crate::costs::Costs;
use crate::experts::expose;
use crate::graph::Graph;
use crate::k3::K3;
use crate::ledger::Ledger;
use crate::model::Parts;
use crate::plan::{Demand, ExpertDemand};
use crate::spine::{LOADERS, SpineMemory};
use crate::transformer::Transformer;
use crate::{Device, Error, Family, Model, Plan, Result, snapshot};

const MAX_THREADS: usize = 1024;

/// [`Spine::Auto`] keeps a spine of up to this many bytes as released.
const SMALL_SPINE: u64 = 4 << 30;

/// Memory for the program's code and stacks, and for what the allocator holds back.
const PROCESS_BYTES: u64 = 40 << 20;
const BYTES_PER_THREAD: u64 = 1 << 20;
const TOKENIZER_BYTES_PER_ID: u64 = 800;
/// The most that one loader holds besides the matrix that it fills.
const BYTES_PER_LOADER: u64 = 16 << 20;
/// What a graphics card's driver and libraries take of RAM.
const CARD_PROCESS_BYTES: u64 = 1 << 30;
const SLOT_ALIGNMENT: u64 = 4096;

/// The format of the *spine*: the weights that every token uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spine {
    /// Row-int8 if the released spine exceeds 4 GiB, as K3's does. The choice depends on the model
    /// alone, so that neither free memory nor the layout on disk can change the text.
    #[default]
    Auto,
    /// A signed byte for each weight and a scale for each row: half the size, and lossy.
    Int8,
    /// As released.
    Bf16,
}

/// Choices for opening a model. Only the spine's format and the device affect its output.
#[must_use]
pub struct Builder<'a> {
    dir: PathBuf,
    device: Device,
    threads: Option<usize>,
    spine: Spine,
    ram: u64,
    card_memory: u64,
    weights: Option<Weights>,
    tokenizer: Option<Tokenizer>,
    expert_cache: u64,
    context: usize,
    set_aside: u64,
    storage: OpenOptions,
    tune_cache: Box<dyn FnOnce(CacheOptions) -> CacheOptions + 'a>,
    on_plan: Box<dyn FnOnce(&Plan) + 'a>,
    on_progress: Box<dyn FnMut(u64, u64) + 'a>,
}

/// A model that has been checked and planned, and not yet loaded.
struct Prepared {
    gpu: Option<Gpu>,
    family: Family,
    config: ConfigFile,
    graph: Box<dyn Graph>,
    catalog: Catalog,
    encoding: Encoding,
    source: Option<Arc<dyn ExpertSource>>,
    plan: Plan,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            device: Device::Auto,
            threads: None,
            spine: Spine::Auto,
            ram: u64::MAX,
            card_memory: u64::MAX,
            weights: None,
            tokenizer: None,
            expert_cache: u64::MAX,
            context: 0,
            set_aside: 0,
            storage: OpenOptions::default(),
            tune_cache: Box::new(|options| options),
            on_plan: Box::new(|_| ()),
            on_progress: Box::new(|_, _| ()),
        }
    }

    /// Where to compute. A device that is named and absent is an error.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Threads that compute, from 1 to 1,024. The default is one for each processor.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The spine's format.
    pub fn spine(self, spine: Spine) -> Self {
        Self { spine, ..self }
    }

    /// An upper bound on memory, in bytes. No more than is available is used in any case.
    pub fn ram(self, ram: u64) -> Self {
        Self { ram, ..self }
    }

    /// The same for a graphics card that has memory of its own.
    pub fn card_memory(self, card_memory: u64) -> Self {
        Self { card_memory, ..self }
    }

    /// Takes these weights in place of the folder's, for benchmarks.
    #[doc(hidden)]
    pub fn weights(self, weights: Weights) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// Takes the model's tokenizer from a caller that has opened it already.
    pub fn tokenizer(self, tokenizer: Tokenizer) -> Self {
        Self { tokenizer: Some(tokenizer), ..self }
    }

    /// An upper bound on each tier of the expert cache, in bytes. Any size works, zero too.
    pub fn expert_cache(self, expert_cache: u64) -> Self {
        Self { expert_cache, ..self }
    }

    /// Sets memory aside for a prompt of this many tokens and an answer, even if more of the spine
    /// must then be streamed.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: tokens, ..self }
    }

    /// Leaves this many bytes for drafters if it can, even if more of the spine must be streamed.
    pub fn set_aside(self, set_aside: u64) -> Self {
        Self { set_aside, ..self }
    }

    /// How the files are opened.
    pub fn storage(self, storage: OpenOptions) -> Self {
        Self { storage, ..self }
    }

    /// Adjusts the expert cache's options, after the plan has sized it.
    #[doc(hidden)]
    pub fn tune_cache(self, tune: impl FnOnce(CacheOptions) -> CacheOptions + 'a) -> Self {
        Self { tune_cache: Box::new(tune), ..self }
    }

    /// Is told the plan before anything large is loaded.
    pub fn on_plan(self, report: impl FnOnce(&Plan) + 'a) -> Self {
        Self { on_plan: Box::new(report), ..self }
    }

    /// Is told how many bytes of the spine are loaded, and how many will be.
    pub fn on_progress(self, report: impl FnMut(u64, u64) + 'a) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// Checks the model and plans its memory without loading it, as if `available` bytes were usable.
    pub fn plan_for(self, available: u64) -> Result<Plan> {
        Ok(self.prepare(self.open_weights()?, available)?.plan)
    }

    /// Opens the model.
    pub fn open(self) -> Result<Model> {
        let weights = self.open_weights()?;
        let fingerprint = weights.fingerprint()?;
        let Prepared { gpu, family, config, graph, catalog, encoding, source, plan } =
            self.prepare(weights, usable_memory())?;
        let meta_dir = catalog.weights.meta_dir().to_owned();
        let open = || Tokenizer::exists(&meta_dir).then(|| Tokenizer::open(&meta_dir));
        let tokenizer = self.tokenizer.map(Ok).or_else(open).transpose()?;
        let stop_ids = stop_ids(&config, &meta_dir, tokenizer.as_ref())?;
        (self.on_plan)(&plan);
        if plan.spine_streamed > 0 && encoding == Encoding::RowInt8 && !catalog.weights.has_int8() {
            tracing::warn!(
                "the streamed spine is read as BF16, twice the size shown, and quantised for every \
                 token; `deltafin convert-spine-int8` or `deltafin pack` does that once"
            );
        }

        let spine =
            SpineMemory::load(catalog, encoding, &plan.homes, gpu.clone(), self.on_progress)?;
        let card = gpu.clone().zip(plan.card.as_ref()).zip(source.as_ref());
        let card = card.map(|((gpu, card), source)| {
            let (layers, experts) = (source.layers(), source.experts());
            let cache = CardCache::new(layers, experts, slot_bytes(&**source), card.expert_cache);
            Arc::new(Card { gpu, cache })
        });
        let options =
            (self.tune_cache)(CacheOptions::new(plan.expert_cache, plan.read_slots).prefault());
        let cache =
            source.map(|source| ExpertCache::new(source, options)).transpose()?.map(Arc::new);
        if let Some((card, cache)) = card.as_ref().zip(cache.as_ref()) {
            // SAFETY: the result is the slot's attachment.
            cache.attach(|slot| unsafe { expose(&card.gpu, slot) });
        }
        let in_ram = cache.clone();
        let ram = Ledger::new(plan.of_ram(), move |bytes| {
            in_ram.iter().for_each(|cache| cache.set_limit(bytes));
        });
        let on_card = card.clone();
        let limit_card = move |bytes| on_card.iter().for_each(|card| card.limit_cache(bytes));
        let ledger = match plan.card {
            Some(_) => Ledger::new(plan.clone(), limit_card),
            None => Arc::clone(&ram),
        };
        let ops = gpu.map_or_else(|| Backend::cpu(Isa::best(), plan.threads), Backend::on);
        let ops = ops.map_err(Error::Thread)?;
        Ok(Model(Arc::new(Parts {
            fingerprint: snapshot::fingerprint(&fingerprint, &plan, &ops),
            ops,
            ledger,
            ram,
            card,
            family,
            graph,
            spine,
            cache,
            plan,
            tokenizer,
            stop_ids,
            meta_dir,
        })))
    }

    fn open_weights(&self) -> Result<Weights> {
        Ok(self.weights.clone().map_or_else(|| Weights::open(&self.dir, &self.storage), Ok)?)
    }

    fn prepare(&self, weights: Weights, available: u64) -> Result<Prepared> {
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = self.threads.unwrap_or(processors.min(MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Invalid(format!(
                "cannot compute on {threads} threads; use 1 to {MAX_THREADS}"
            )));
        }

        let config = ConfigFile::read(&weights.meta_dir().join("config.json"))?;
        let (family, mut catalog) = (family(&config)?, Catalog::new(weights));
        let graph: Box<dyn Graph> = match family {
            Family::KimiK3 => Box::new(K3::new(&config, &mut catalog)?),
            _ => Box::new(Transformer::new(&config, family, &mut catalog)?),
        };
        let outline = graph.outline();
        let source =
            outline.experts.as_ref().map(|spec| catalog.weights.experts(spec)).transpose()?;

        let released = || catalog.entries.iter().map(|entry| entry.bytes(Encoding::Bf16));
        let encoding = match self.spine {
            Spine::Auto if released().sum::<u64>() <= SMALL_SPINE => Encoding::Bf16,
            Spine::Bf16 => Encoding::Bf16,
            Spine::Auto | Spine::Int8 => Encoding::RowInt8,
        };
        let experts =
            outline.experts.as_ref().zip(source.as_ref()).map(|(spec, source)| ExpertDemand {
                count: spec.count() as u64,
                top_k: outline.top_k,
                bytes: spec.expert_bytes() as u64,
                slot_bytes: slot_bytes(&**source),
            });
        let processor = format!("CPU ({}), {threads} threads", Isa::best().name());
        let demand = Demand {
            entries: &catalog.entries,
            encoding,
            costs: Costs::of(&*graph, false),
            overhead: PROCESS_BYTES
                + threads as u64 * BYTES_PER_THREAD
                + outline.common.vocab as u64 * TOKENIZER_BYTES_PER_ID
                + catalog.vector_bytes,
            loading: LOADERS as u64 * released().max().unwrap_or(0).min(BYTES_PER_LOADER),
            experts: experts.unwrap_or_default(),
            max_positions: outline.common.max_positions,
            context: self.context,
            set_aside: self.set_aside,
            budget: self.ram.min(available),
            cache_limit: self.expert_cache,
            threads,
            device: Device::Cpu,
            processor: &processor,
        };
        let plan_on = |device| {
            let plan = |demand| self.plan_on(device, demand, &*graph, catalog.vector_bytes);
            plan(demand).or_else(|_| plan(Demand { set_aside: 0, ..demand }))
        };
        let (gpu, plan) = match self.device.gpu().map(plan_on) {
            Some(Err(error)) if self.device == Device::Auto => {
                tracing::warn!("computing on the CPU, since the GPU cannot be used: {error}");
                plan_on(Device::Cpu)?
            }
            Some(planned) => planned?,
            None => plan_on(Device::Cpu)?,
        };
        Ok(Prepared { gpu, family, config, graph, catalog, encoding, source, plan })
    }

    /// Opens `device`, and adapts the CPU's `demand` to it.
    fn plan_on(
        &self,
        device: Device,
        demand: Demand<'_>,
        graph: &dyn Graph,
        vector_bytes: u64,
    ) -> Result<(Option<Gpu>, Plan)> {
        let Some(gpu) = device.open()? else { return Ok((None, demand.plan()?)) };
        let (costs, free) = (Costs::of(graph, true), gpu.free_memory()?);
        let mut demand = Demand { device, processor: gpu.name(), costs, ..demand };
        let plan = if gpu.shares_memory() {
            demand.overhead += vector_bytes;
            let mut plan = Demand { budget: demand.budget.min(free), ..demand }.plan()?;
            plan.beyond_gpu_limit = demand.budget - plan.budget;
            plan
        } else {
            // A matrix passes through RAM whole on its way to the card.
            let mut sizes: Vec<_> =
                demand.entries.iter().map(|e| e.bytes(demand.encoding)).collect();
            sizes.sort_unstable();
            demand.loading += sizes.iter().rev().take(LOADERS).sum::<u64>();
            demand.overhead += CARD_PROCESS_BYTES;
            let experts = graph.outline().experts.as_ref().map_or(0, |spec| spec.experts());
            demand.plan_with_card(self.card_memory.min(free), vector_bytes, experts as u64)?
        };
        Ok((Some(gpu), plan))
    }
}

fn slot_bytes(source: &dyn ExpertSource) -> u64 {
    (source.slot_bytes() as u64).next_multiple_of(SLOT_ALIGNMENT)
}

/// What is available, less a margin for other programs. Paging costs far more than a smaller
/// cache, and macOS starts compressing well before memory runs out.
fn usable_memory() -> u64 {
    let available = deltafin_storage::memory::available();
    available - available / if cfg!(target_os = "macos") { 6 } else { 16 }
}

fn family(config: &ConfigFile) -> Result<Family> {
    config.typed("model_type", "kimi_k3, granitemoe, qwen3 and llama", |name| {
        match name.as_str()? {
            "kimi_k3" => Some(Family::KimiK3),
            "granitemoe" => Some(Family::GraniteMoe),
            "qwen3" => Some(Family::Qwen3),
            "llama" => Some(Family::Llama),
            _ => None,
        }
    })
}

/// Every id that any of the model's files names as an end.
fn stop_ids(
    config: &ConfigFile,
    meta_dir: &Path,
    tokenizer: Option<&Tokenizer>,
) -> Result<Vec<u32>> {
    let mut ids = config.list("eos_token_id")?;
    let generation = meta_dir.join("generation_config.json");
    if generation.exists() {
        ids.extend(ConfigFile::read(&generation)?.list("eos_token_id")?);
    }
    ids.extend(tokenizer.into_iter().flat_map(Tokenizer::stop_ids));
    ids.sort_unstable();
    ids.dedup();
    Ok(ids)
}
