//! Threads that wait for a source's downloads, so that neither callers nor readers do.

use std::collections::VecDeque;
use std::sync::Weak;
use std::{io, thread};

use deltafin_io::Slot;

use crate::planner::Key;
use crate::runtime::Runtime;

/// Enough connections to fill a home line, and few enough for a hub to tolerate.
const MOST_AT_ONCE: usize = 8;

/// The downloads that wait for a thread. Threads last only while there are some.
#[derive(Default)]
pub(crate) struct Downloads {
    queue: VecDeque<(Key, Slot)>,
    threads: usize,
}

impl Downloads {
    pub(crate) fn push(
        &mut self,
        key: Key,
        slot: Slot,
        runtime: &Weak<Runtime>,
    ) -> Result<(), (Slot, io::Error)> {
        if self.threads < MOST_AT_ONCE {
            let runtime = runtime.clone();
            match thread::Builder::new().name("download".into()).spawn(move || work(&runtime)) {
                Ok(_) => self.threads += 1,
                Err(error) if self.threads == 0 => return Err((slot, error)),
                Err(_) => {}
            }
        }
        self.queue.push_back((key, slot));
        Ok(())
    }

    /// Takes back a download that has not begun.
    pub(crate) fn cancel(&mut self, key: Key) -> Option<Slot> {
        let at = self.queue.iter().position(|(queued, _)| *queued == key)?;
        self.queue.remove(at).map(|(_, slot)| slot)
    }

    fn next_or_retire(&mut self) -> Option<(Key, Slot)> {
        self.threads -= usize::from(self.queue.is_empty());
        self.queue.pop_front()
    }
}

fn work(runtime: &Weak<Runtime>) {
    while let Some(runtime) = runtime.upgrade() {
        let Some((key, slot)) = runtime.state.lock().downloads.next_or_retire() else { return };
        runtime.download(key, slot);
    }
}
