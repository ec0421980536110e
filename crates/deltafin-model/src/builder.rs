//! Opening a model: check it, plan its memory, then load its spine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafin_cache::{CacheOptions, ExpertCache, ExpertSource, VramCache};
use deltafin_kernels::{Gpu, Isa, Split};
use deltafin_storage::{Encoding, OpenOptions, Weights};
use deltafin_text::Tokenizer;

use crate::arch::catalog::Catalog;
use crate::arch::config::ConfigFile;
use crate::arch::graph::Graph;
use crate::arch::k3::K3;
use crate::arch::transformer::Transformer;
use crate::exec::experts::Experts;
use crate::exec::experts::discrete::DiscreteExperts;
use crate::exec::experts::host::HostExperts;
use crate::exec::experts::unified::UnifiedExperts;
use crate::exec::images::tower::Tower;
use crate::exec::model::Inner;
use crate::exec::sharing::Budgets;
use crate::exec::snapshot;
use crate::exec::spine::{Cuts, LOADERS, SpineMemory};
use crate::memory::plan::{ExpertSizes, Requirements};
use crate::memory::vram::Vram;
use crate::{Device, Error, Family, Model, Plan, Result, Spine, device};

const MAX_THREADS: usize = 1024;

/// [`Spine::Auto`] keeps a spine of up to this many bytes as released.
const SMALL_SPINE: u64 = 4 << 30;

/// Memory for the program's code and stacks, and for what the allocator holds back.
const PROCESS_BYTES: u64 = 40 << 20;
const BYTES_PER_THREAD: u64 = 1 << 20;
const TOKENIZER_BYTES_PER_ID: u64 = 800;
/// The most that one loader holds besides the matrix that it fills.
const BYTES_PER_LOADER: u64 = 16 << 20;
/// What CUDA's driver and libraries take of RAM.
const GPU_PROCESS_BYTES: u64 = 1 << 30;
const SLOT_ALIGNMENT: u64 = 4096;

/// Choices for opening a model. Only the spine's format, the device and the size of images affect its output.
#[must_use]
pub struct Builder<'a> {
    dir: PathBuf,
    device: Device,
    threads: Option<usize>,
    spine: Spine,
    ram: u64,
    vram: u64,
    weights: Option<Weights>,
    tokenizer: Option<Tokenizer>,
    expert_cache: u64,
    context: usize,
    image_tokens: usize,
    set_aside: u64,
    upload_share: Option<f64>,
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

impl Model {
    /// Opens the model in `dir` with automatic settings.
    ///
    /// It plans for nearly all the memory that is available, since whatever the spine leaves becomes
    /// the expert cache. A model that fits whole takes only what it needs. [`Builder::ram`] sets a limit.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self> {
        Self::builder(dir).open()
    }

    /// Starts choosing how to open the model in `dir`.
    pub fn builder<'a>(dir: impl AsRef<Path>) -> Builder<'a> {
        Builder::new(dir.as_ref())
    }
}

impl<'a> Builder<'a> {
    pub(crate) fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            device: Device::Auto,
            threads: None,
            spine: Spine::Auto,
            ram: u64::MAX,
            vram: u64::MAX,
            weights: None,
            tokenizer: None,
            expert_cache: u64::MAX,
            context: 0,
            image_tokens: usize::MAX,
            set_aside: 0,
            upload_share: None,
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

    /// Threads that compute, from 1 to 1,024. The default is one for each processor, of which up to a
    /// quarter make room for the readers while tokens are generated from the drives.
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

    /// The same for a GPU that has memory of its own.
    pub fn vram(self, vram: u64) -> Self {
        Self { vram, ..self }
    }

    /// Takes these weights in place of the folder's, for rehearsals and benchmarks.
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

    /// Sets memory aside for this many tokens from the start. Without it, the spine gives way to them
    /// when they come, and is loaded again afterwards.
    pub fn context(self, tokens: usize) -> Self {
        Self { context: tokens, ..self }
    }

    /// Has its tokenizer scale each image down until it takes at most this many tokens, or one.
    pub fn image_tokens(self, image_tokens: usize) -> Self {
        Self { image_tokens, ..self }
    }

    /// Leaves this many bytes for drafters if it can, even if more of the spine must be streamed.
    pub fn set_aside(self, set_aside: u64) -> Self {
        Self { set_aside, ..self }
    }

    /// Lets a streamed install download the experts that it lacks from `hub`, when they are needed.
    #[cfg(feature = "download")]
    pub fn download(self, hub: crate::Hub) -> Self {
        Self { storage: self.storage.hub(hub), ..self }
    }

    /// How the files are opened. This replaces what was said about downloads.
    pub fn storage(self, storage: OpenOptions) -> Self {
        Self { storage, ..self }
    }

    /// Adjusts the expert cache's options, after the plan has sized it.
    #[doc(hidden)]
    pub fn tune_cache(self, tune: impl FnOnce(CacheOptions) -> CacheOptions + 'a) -> Self {
        Self { tune_cache: Box::new(tune), ..self }
    }

    /// For tests: of the weights in RAM, a GPU is sent this share, whatever the rates are.
    #[doc(hidden)]
    pub fn upload_share(self, share: f64) -> Self {
        Self { upload_share: Some(share), ..self }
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
        Ok(self.prepare(self.open_weights()?, available, None)?.plan)
    }

    /// The same for a GPU that is not at hand, with `vram` or else sharing the RAM.
    #[doc(hidden)]
    pub fn plan_for_gpu(self, available: u64, vram: Option<Vram>) -> Result<Plan> {
        Ok(self.prepare(self.open_weights()?, available, Some(vram))?.plan)
    }

    /// Opens the model.
    pub fn open(self) -> Result<Model> {
        let weights = self.open_weights()?;
        let fingerprint = weights.fingerprint()?;
        let Prepared { gpu, family, config, graph, catalog, encoding, source, plan } =
            self.prepare(weights, deltafin_sys::memory::usable(), None)?;
        let meta_dir = catalog.weights.meta_dir().to_owned();
        let open = || Tokenizer::exists(&meta_dir).then(|| Tokenizer::open(&meta_dir));
        let tokenizer = self.tokenizer.map(Ok).or_else(open).transpose()?;
        // A model whose tower is missing or unknown still takes text.
        let tower = Tower::open(&catalog.weights);
        let tokenizer = tokenizer.map(|tokenizer| match &tower {
            Ok(_) => tokenizer.image_tokens(self.image_tokens),
            Err(error) => tokenizer.without_images(&error.to_string()),
        });
        let row_flops = row_flops(&catalog, &*graph, &plan);
        let stop_ids = stop_ids(&config, &meta_dir, tokenizer.as_ref())?;
        (self.on_plan)(&plan);
        if plan.spine_streamed > 0 && encoding == Encoding::RowInt8 && !catalog.weights.has_int8() {
            tracing::warn!(
                "the streamed spine is read as BF16, twice the size shown, and quantised for every \
                 token; `deltafin convert-spine-int8` or `deltafin pack` does that once"
            );
        }

        // Before the spine fills the GPU, since this times an upload.
        let split = |gpu| match self.upload_share {
            Some(share) => Ok(Split::fixed(share)),
            // Only K3's experts are MXFP4.
            None if matches!(family, Family::KimiK3 | Family::KimiK31) => {
                Split::measure(gpu, plan.expert_bytes_of_a_row())
            }
            None => Split::measure(gpu, 0),
        };
        let split = gpu.as_ref().filter(|_| plan.vram.is_some()).map(split).transpose()?;
        let ops = device::backend(gpu.clone(), plan.threads, split)?;
        let cuts = (&plan.order[..], Cuts::planned(&plan));
        let spine =
            Arc::new(SpineMemory::load(catalog, encoding, cuts, gpu.clone(), self.on_progress)?);
        let options = CacheOptions::new(plan.expert_cache, plan.read_slots);
        let options = (self.tune_cache)(options.may_grow_to(plan.largest_cache).prefault());
        let (experts, discrete) =
            open_experts(source, options, gpu.as_ref(), &plan, graph.shape().top_k)?;
        let budgets = Budgets::new(&plan, &spine, experts.clone(), discrete, gpu.as_ref());
        let model = Model(Arc::new(Inner {
            fingerprint: snapshot::fingerprint(&fingerprint, &plan, &ops),
            ops,
            // Checking four fast drives takes about four processors.
            spared_threads: if self.threads.is_none() { plan.threads / 8 * 2 } else { 0 },
            budgets,
            experts,
            tower,
            images: Default::default(),
            row_flops,
            family,
            graph,
            spine,
            plan,
            tokenizer,
            stop_ids,
            meta_dir,
        }));
        model.0.wire();
        Ok(model)
    }

    fn open_weights(&self) -> Result<Weights> {
        Ok(self.weights.clone().map_or_else(|| Weights::open(&self.dir, &self.storage), Ok)?)
    }

    /// With `absent_gpu` it opens no device, and plans for that one.
    fn prepare(
        &self,
        weights: Weights,
        available: u64,
        absent_gpu: Option<Option<Vram>>,
    ) -> Result<Prepared> {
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
            Family::KimiK3 | Family::KimiK31 => Box::new(K3::new(&config, &mut catalog)?),
            _ => Box::new(Transformer::new(&config, family, &mut catalog)?),
        };
        let shape = graph.shape();
        let source =
            shape.experts.as_ref().map(|spec| catalog.weights.experts(spec)).transpose()?;

        let released = || catalog.entries.iter().map(|entry| entry.bytes(Encoding::Bf16));
        let encoding = match self.spine {
            Spine::Auto if released().sum::<u64>() <= SMALL_SPINE => Encoding::Bf16,
            Spine::Bf16 => Encoding::Bf16,
            Spine::Auto | Spine::Int8 => Encoding::RowInt8,
        };
        let experts =
            shape.experts.as_ref().zip(source.as_ref()).map(|(spec, source)| ExpertSizes {
                count: spec.count() as u64,
                per_layer: spec.experts() as u64,
                top_k: shape.top_k,
                bytes: spec.expert_bytes() as u64,
                slot_bytes: slot_bytes(&**source),
            });
        let processor = format!("CPU ({}), {threads} threads", Isa::best().name());
        let needs = Requirements {
            entries: &catalog.entries,
            encoding,
            costs: graph.costs(false),
            overhead: PROCESS_BYTES
                + threads as u64 * BYTES_PER_THREAD
                + shape.common.vocab as u64 * TOKENIZER_BYTES_PER_ID
                + catalog.vector_bytes,
            loading: LOADERS as u64 * released().max().unwrap_or(0).min(BYTES_PER_LOADER),
            experts: experts.unwrap_or_default(),
            attention_flops: shape.attention_flops as u64,
            max_positions: shape.common.max_positions,
            context: self.context,
            set_aside: self.set_aside,
            budget: self.ram.min(available),
            cache_limit: self.expert_cache,
            threads,
            device: Device::Cpu,
            processor: &processor,
        };
        let plan_on = |device| {
            let plan = |needs| self.plan_on(device, family, needs, &*graph, catalog.vector_bytes);
            plan(needs).or_else(|_| plan(Requirements { set_aside: 0, ..needs }))
        };
        if let Some(vram) = absent_gpu {
            let needs = Requirements { processor: "a GPU", costs: graph.costs(true), ..needs };
            let plan = plan_on_gpu(needs, vram, u64::MAX, catalog.vector_bytes)?;
            return Ok(Prepared {
                gpu: None,
                family,
                config,
                graph,
                catalog,
                encoding,
                source,
                plan,
            });
        }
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

    /// Opens `device`, and adapts the CPU's `needs` to it.
    fn plan_on(
        &self,
        device: Device,
        family: Family,
        needs: Requirements<'_>,
        graph: &(dyn Graph + 'static),
        vector_bytes: u64,
    ) -> Result<(Option<Gpu>, Plan)> {
        let Some(gpu) = device.open(family == Family::KimiK31)? else {
            return Ok((None, needs.plan()?));
        };
        let (costs, free) = (graph.costs(true), gpu.free_memory()?);
        let needs = Requirements { device, processor: gpu.name(), costs, ..needs };
        let vram =
            Vram { bytes: self.vram.min(free), granule: gpu.granule(), margin: gpu.margin() };
        let plan = plan_on_gpu(needs, (!gpu.shares_memory()).then_some(vram), free, vector_bytes)?;
        Ok((Some(gpu), plan))
    }
}

/// A GPU without `vram` can keep `resident` bytes of RAM resident.
fn plan_on_gpu(
    mut needs: Requirements<'_>,
    vram: Option<Vram>,
    resident: u64,
    vector_bytes: u64,
) -> Result<Plan> {
    if vram.is_some() || matches!(needs.device, Device::Cuda(_)) {
        needs.overhead += GPU_PROCESS_BYTES;
    }
    let Some(vram) = vram else {
        needs.overhead += vector_bytes + needs.costs.scores;
        needs.costs = needs.costs.with_gaps();
        let mut plan = Requirements { budget: needs.budget.min(resident), ..needs }.plan()?;
        plan.beyond_gpu_limit = needs.budget - plan.budget;
        return Ok(plan);
    };
    // A matrix passes through RAM whole on its way to the GPU.
    let mut sizes: Vec<_> = needs.entries.iter().map(|entry| entry.bytes(needs.encoding)).collect();
    sizes.sort_unstable();
    needs.loading += sizes.iter().rev().take(LOADERS).sum::<u64>();
    needs.plan_with_vram(vram, vector_bytes)
}

/// The experts, and the same again if they are on a GPU with memory of its own.
type Opened = (Option<Arc<dyn Experts>>, Option<Arc<DiscreteExperts>>);

/// Chooses how experts are computed.
fn open_experts(
    source: Option<Arc<dyn ExpertSource>>,
    options: CacheOptions,
    gpu: Option<&Gpu>,
    plan: &Plan,
    top_k: usize,
) -> Result<Opened> {
    let Some(source) = source else { return Ok((None, None)) };
    let options = options.attach_in_groups(gpu.map_or(1, Gpu::slots_in_a_buffer));
    let cache = ExpertCache::new(source.clone(), options)?;
    Ok(match (gpu.cloned(), &plan.vram) {
        (None, _) => (Some(Arc::new(HostExperts(cache))), None),
        (Some(gpu), None) => (Some(Arc::new(UnifiedExperts::new(cache, gpu, top_k))), None),
        (Some(gpu), Some(vram)) => {
            let most = (vram.expert_cache / vram.slots.cost) as usize;
            let tier = VramCache::new(source.layers(), source.experts(), most);
            let experts = Arc::new(DiscreteExperts::new(cache, tier, vram.slots, gpu, top_k));
            (Some(experts.clone()), Some(experts))
        }
    })
}

fn slot_bytes(source: &dyn ExpertSource) -> u64 {
    (source.slot_bytes() as u64).next_multiple_of(SLOT_ALIGNMENT)
}

/// About the arithmetic of a row of K3, a byte of whose experts holds about two weights.
fn row_flops(catalog: &Catalog, graph: &dyn Graph, plan: &Plan) -> f64 {
    let spine: usize = catalog.entries.iter().map(|entry| entry.rows * entry.cols).sum();
    let layers = graph.shape().experts.as_ref().map_or(0, |spec| spec.layers().len());
    2.0 * (spine as u64 + 2 * layers as u64 * plan.expert_bytes_of_a_row()) as f64
}

fn family(config: &ConfigFile) -> Result<Family> {
    config.typed("model_type", "kimi_k3, kimi_k31, granitemoe, qwen3 and llama", |name| {
        match name.as_str()? {
            // People relabel K3.1 to get it into engines for K3.
            "kimi_k3" if config.get("text_config.dsa_config").is_none() => Some(Family::KimiK3),
            "kimi_k3" | "kimi_k31" => Some(Family::KimiK31),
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
