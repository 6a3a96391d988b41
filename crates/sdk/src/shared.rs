//! The state that the program's threads share with the background thread, and how each wakes the
//! other.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use tokio::sync::Notify;

use crate::state::{Clock, State};

pub(crate) fn now() -> Clock {
    Clock { monotonic: Instant::now(), wall: SystemTime::now().into() }
}

pub(crate) struct Shared {
    /// Never held across an await, or while the program's code runs.
    state: Mutex<State>,
    pub(crate) wake_link: Notify,
    pub(crate) wake_program: Notify,
}

impl Shared {
    pub(crate) fn new(state: State) -> Self {
        Self { state: Mutex::new(state), wake_link: Notify::new(), wake_program: Notify::new() }
    }

    /// Also sets the state's clock. Poisoning is ignored, so that a panic on the background thread
    /// reaches the program as an error.
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.set_clock(now());
        state
    }

    /// Changes the state, and wakes each side that now has something to do.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        let for_link = state.has_calls();
        let for_program = state.has_events();
        drop(state);
        if for_link {
            self.wake_link.notify_one();
        }
        if for_program {
            self.wake_program.notify_one();
        }
        result
    }
}
