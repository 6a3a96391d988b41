//! Waiting for a condition, never for a time.

use std::time::{Duration, Instant};

/// Long enough for a machine that is busy with other work. Only a failing test waits this long.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Polls until `probe` gives a value, or `limit` has passed.
pub(crate) fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let value = probe();
        if value.is_some() || start.elapsed() > limit {
            return value;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// Polls until `probe` gives a value, and panics at the [`DEADLINE`]. It blocks the thread.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(DEADLINE, probe) {
        Some(value) => value,
        None => panic!("gave up after {DEADLINE:?} of waiting for this: {what}"),
    }
}

/// Polls until `holds` is true, and panics at the [`DEADLINE`]. It blocks the thread.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Awaits `future`, and panics at the [`DEADLINE`].
pub async fn within_deadline<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    let outcome = tokio::time::timeout(DEADLINE, future).await;
    outcome.unwrap_or_else(|_| panic!("gave up after {DEADLINE:?} of waiting for this: {what}"))
}
