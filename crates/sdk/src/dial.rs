//! Finding a master that answers, among those listed.

use std::sync::atomic::{AtomicUsize, Ordering};

use allot_proto::Masters;
use tonic::transport::{Channel, Endpoint};

use crate::Error;
use crate::error::root_cause;

#[derive(Debug)]
pub(crate) struct Dialer {
    pub(crate) masters: Masters,
    endpoints: Vec<Endpoint>,
    /// Each dial starts after the master last reached, since that one has just failed its caller.
    next: AtomicUsize,
}

impl Dialer {
    pub(crate) fn new(masters: &str) -> Result<Self, Error> {
        let masters: Masters = masters.parse()?;
        Ok(Self { endpoints: masters.endpoints(), masters, next: AtomicUsize::new(0) })
    }

    pub(crate) fn count(&self) -> usize {
        self.endpoints.len()
    }

    /// Tries each master once.
    pub(crate) async fn dial(&self) -> Result<Channel, Error> {
        let first = self.next.load(Ordering::Relaxed);
        let mut cause = String::new();
        for index in (first..first + self.count()).map(|index| index % self.count()) {
            match self.endpoints[index].connect().await {
                Ok(channel) => {
                    self.next.store(index + 1, Ordering::Relaxed);
                    return Ok(channel);
                }
                Err(error) => cause = root_cause(&error),
            }
        }
        Err(Error::unreachable(&self.masters, cause))
    }
}
