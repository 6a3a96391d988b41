//! Runs pulls on threads of their own, a few at a time for each tenant.
//!
//! There is no limit that tenants share, so one tenant's stalled pulls delay nobody else's. Nor are
//! these the runtime's blocking threads, which the agent would wait for when it stops.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use tokio::sync::{Semaphore, oneshot};

use crate::image::{Failure, Fault, Pull};

const PER_TENANT: usize = 6;

#[derive(Default)]
pub(super) struct Workers(HashMap<String, Weak<Semaphore>>);

impl Workers {
    pub fn slots_of(&mut self, tenant: &str) -> Arc<Semaphore> {
        self.0.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slots = Arc::new(Semaphore::new(PER_TENANT));
            self.0.retain(|_, slots| slots.strong_count() > 0);
            self.0.insert(tenant.into(), Arc::downgrade(&slots));
            slots
        })
    }

    pub fn run<T: Send + 'static>(
        &mut self,
        tenant: &str,
        pull: Pull,
        work: fn(&Pull) -> Result<T, Failure>,
    ) -> impl Future<Output = Result<T, Failure>> + use<T> {
        let slots = self.slots_of(tenant);
        async move {
            let why = format!("waiting for {PER_TENANT} other pulls of the same owner");
            pull.progress.set_delay(Some(why));
            let slot = slots.acquire_owned().await;
            pull.progress.set_delay(None);
            let (done, result) = oneshot::channel();
            let thread = std::thread::Builder::new().name("allot-pull".into());
            let started = thread.spawn(move || {
                let _ = done.send(work(&pull));
                drop(slot);
            });
            started.map_err(|why| Fault::Disk.because(format!("cannot start a thread: {why}")))?;
            result.await.unwrap_or_else(|_| Err(Fault::Disk.because("this is a bug in Allot")))
        }
    }
}
