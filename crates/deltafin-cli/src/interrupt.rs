//! Ctrl-C. It ends the program, unless someone has offered to stop tidily instead.

use std::{
    process,
    sync::{Mutex, MutexGuard, Once, PoisonError},
    time::{Duration, Instant},
};

/// What shells expect of a program that SIGINT stopped.
pub(crate) const EXIT_CODE: u8 = 130;

/// People press Ctrl-C several times in a row, and that must not cost them their conversation.
const PATIENCE: Duration = Duration::from_secs(2);

enum State {
    Uncaught,
    Waiting,
    Pressed(Instant),
    /// Stopping is taking long, and the next press quits.
    Warned,
}

static STATE: Mutex<State> = Mutex::new(State::Uncaught);

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While this exists, Ctrl-C only asks its owner to stop.
pub(crate) struct Catch(());

impl Catch {
    pub(crate) fn start() -> Self {
        static HANDLER: Once = Once::new();
        *state() = State::Waiting;
        HANDLER.call_once(|| {
            if let Err(error) = ctrlc::set_handler(pressed) {
                tracing::warn!("Ctrl-C will end the program, since it cannot be caught: {error}");
            }
        });
        Self(())
    }

    pub(crate) fn is_requested(&self) -> bool {
        !matches!(*state(), State::Waiting)
    }

    /// Forgets the presses so far.
    pub(crate) fn reset(&self) {
        *state() = State::Waiting;
    }
}

impl Drop for Catch {
    fn drop(&mut self) {
        *state() = State::Uncaught;
    }
}

fn pressed() {
    let mut state = state();
    match *state {
        State::Uncaught | State::Warned => process::exit(EXIT_CODE.into()),
        State::Waiting => *state = State::Pressed(Instant::now()),
        State::Pressed(first) if first.elapsed() < PATIENCE => {}
        State::Pressed(_) => {
            *state = State::Warned;
            say!("\nStopping after this layer. Press Ctrl-C once more to quit.");
        }
    }
}
