//! The SDK's background thread, which keeps the connection of a framework or an executor.
//!
//! It has its own runtime, so a program that blocks its threads cannot hold it up.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::sync::oneshot;

use crate::Error;

/// The thread runs until its work has ended, or until this handle is dropped.
pub(crate) struct Background(oneshot::Receiver<Result<(), Error>>);

impl Background {
    /// Runs `work` on a new thread. `on_end` gets the result, also after a panic or a drop.
    pub(crate) fn spawn(
        work: impl Future<Output = Result<(), Error>> + Send + 'static,
        on_end: impl FnOnce(Result<(), Error>) + Send + 'static,
    ) -> Result<Self, Error> {
        let (mut end, ended) = oneshot::channel();
        let cannot_start =
            |error| Error::Internal(format!("cannot start the SDK's thread: {error}"));
        let main = move || {
            let result = catch_unwind(AssertUnwindSafe(|| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.map_err(cannot_start)?.block_on(async {
                    tokio::select! {
                        result = work => result,
                        () = end.closed() => Ok(()),
                    }
                })
            }));
            let result = result.unwrap_or_else(|_| Err(Error::thread_stopped()));
            on_end(result.clone());
            let _ = end.send(result);
        };
        std::thread::Builder::new().name("allot-sdk".into()).spawn(main).map_err(cannot_start)?;
        Ok(Self(ended))
    }

    pub(crate) async fn join(self) -> Result<(), Error> {
        self.0.await.unwrap_or_else(|_| Err(Error::thread_stopped()))
    }
}
