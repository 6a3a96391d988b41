//! Opens the agent's port for the Mesos API.

use std::net::{SocketAddr, TcpListener};

use allot_model::TaskId;

use crate::Error;
use crate::tasks::state::TaskRecord;

/// Port 0 stands for the one that live executors know, if there are any and it is free.
pub(crate) fn listen(
    address: SocketAddr,
    tasks: &[(TaskId, TaskRecord)],
) -> Result<(TcpListener, SocketAddr), Error> {
    let executors = tasks.iter().filter(|(_, it)| it.executor.is_some() && !it.ended);
    let mut known = executors.filter_map(|(_, it)| u16::try_from(it.mesos.as_ref()?.port).ok());
    let former = known.next().filter(|_| address.port() == 0);
    let choices = former.map(|port| SocketAddr::new(address.ip(), port)).into_iter();
    let bind = || {
        let listener = TcpListener::bind(&*Vec::from_iter(choices.chain([address])))?;
        listener.set_nonblocking(true)?;
        let bound = listener.local_addr()?;
        Ok((listener, bound))
    };
    bind().map_err(|cause| Error::Listen { address, cause })
}
