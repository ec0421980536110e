//! Receives request bodies, and has them parsed, within bounds on memory, time and threads.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::Options;
use crate::core::error::ApiError;

/// So much of every body is taken without asking. Large ones then cannot crowd out the rest.
const SMALL_BYTES: usize = 256 << 10;
/// How many small bodies are parsed and tokenised at once. Large ones go one at a time.
const SMALL_WORKERS: usize = 4;
/// The least average rate, once the client's first timeout has passed.
const BYTES_PER_SECOND: f64 = 65_536.0;

pub(crate) struct BodyLimit {
    options: Options,
    /// A permit for each KiB that large bodies, and what replies keep of them, may hold in all.
    room: Arc<Semaphore>,
    small_workers: Arc<Semaphore>,
    large_worker: Arc<Semaphore>,
}

/// A whole body, and the room that it takes.
pub(crate) struct Received {
    bytes: Vec<u8>,
    room: OwnedSemaphorePermit,
}

impl BodyLimit {
    pub(crate) fn new(options: &Options) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            options: options.clone(),
            room: permits(room_permits(options)),
            small_workers: permits(SMALL_WORKERS),
            large_worker: permits(1),
        }
    }

    /// Room is taken as bytes arrive, so a client cannot hold it by only announcing a length.
    pub(crate) async fn receive(&self, mut body: Body) -> Result<Received, ApiError> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        self.check_size(announced)?;
        drop(self.take_room(announced, 0)?);

        let (mut bytes, mut room, began) = (Vec::new(), self.take_room(0, 0)?, Instant::now());
        loop {
            let earned = Duration::from_secs_f64(bytes.len() as f64 / BYTES_PER_SECOND);
            let deadline = Instant::now().min(began + earned) + self.options.patience;
            let frame = match timeout_at(deadline, body.frame()).await {
                Ok(None) => return Ok(Received { bytes, room }),
                Ok(Some(Ok(frame))) => frame,
                Ok(Some(Err(_))) => {
                    return Err(ApiError::invalid("the body broke off; send the request again"));
                }
                Err(_) => {
                    let message = "the body arrived too slowly; send the request again";
                    return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
                }
            };
            let Some(data) = frame.data_ref() else { continue };
            let size = bytes.len() + data.len();
            self.check_size(size)?;
            room.merge(self.take_room(size, room.num_permits())?);
            bytes.extend_from_slice(data);
        }
    }

    /// Runs `work` off the async threads. It keeps its room and its turn even if the client leaves.
    pub(crate) async fn parse<T: Send + 'static>(
        &self,
        body: Received,
        work: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let is_small = body.room.num_permits() == 0;
        let workers = if is_small { &self.small_workers } else { &self.large_worker };
        let turn = workers.clone().acquire_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let (_turn, body) = (turn, body);
            work(&body.bytes)
        });
        task.await.unwrap_or_else(|_| {
            Err(ApiError::internal("reading the request failed; this is a bug, please report it"))
        })
    }

    /// The room for `bytes` that a reply keeps of its request. Stored items can make them more than
    /// there is room for at all, and such a request takes the whole room.
    pub(crate) fn keep(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let most = room_permits(&self.options).saturating_mul(1024).saturating_add(SMALL_BYTES);
        self.take_room(bytes.min(most), 0)
    }

    fn check_size(&self, size: usize) -> Result<(), ApiError> {
        if size <= self.options.max_request_bytes {
            return Ok(());
        }
        let message =
            format!("the body is larger than {} bytes; send less", self.options.max_request_bytes);
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
            .advised(&self.options))
    }

    /// What a body of `size` bytes needs beyond the permits that it holds.
    fn take_room(&self, size: usize, held: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        let needed = size.saturating_sub(SMALL_BYTES).div_ceil(1024) - held;
        self.room.clone().try_acquire_many_owned(needed as u32).map_err(|_| {
            ApiError::busy("other large requests are in progress; try again when one has ended")
        })
    }
}

fn room_permits(options: &Options) -> usize {
    2 * options.max_request_bytes.div_ceil(1024)
}
