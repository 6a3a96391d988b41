//! The operator's calls about volumes.

use allot_proto::v1 as api;
use allot_proto::v1::volumes_client::VolumesClient;

use super::{Operator, all_pages};
use crate::Error;

impl Operator {
    /// Creates a volume of the caller's. It takes no disk until its first task places it. Repeating
    /// the call changes nothing.
    ///
    /// ```no_run
    /// # async fn example(operator: allot_sdk::Operator) -> Result<(), allot_sdk::Error> {
    /// use allot_sdk::{Mount, Task, api};
    ///
    /// let name = "cache".to_string();
    /// let request = api::CreateVolumeRequest { name, size_bytes: 1 << 30, ..Default::default() };
    /// operator.create_volume(request).await?;
    /// let task = Task::command(["make"]).mount(Mount::volume("cache", "build"));
    /// # Ok(()) }
    /// ```
    pub async fn create_volume(
        &self,
        request: api::CreateVolumeRequest,
    ) -> Result<api::VolumeView, Error> {
        self.wait(rpc!(VolumesClient::create_volume, request)).await
    }

    /// The caller's volumes. An admin's or a read-only token gets everybody's.
    pub async fn volumes(&self) -> Result<Vec<api::VolumeView>, Error> {
        self.list_volumes(false).await
    }

    /// The caller's volumes, whatever its token.
    pub async fn own_volumes(&self) -> Result<Vec<api::VolumeView>, Error> {
        self.list_volumes(true).await
    }

    async fn list_volumes(&self, own_only: bool) -> Result<Vec<api::VolumeView>, Error> {
        let fetch = |page| {
            self.read(rpc!(VolumesClient::list_volumes, api::ListVolumesRequest { page, own_only }))
        };
        let mut volumes = all_pages(fetch, |it| (it.volumes, it.next_page_token)).await?;
        volumes.sort_by_cached_key(|it| it.volume.clone().map(|it| (it.owner, it.name)));
        Ok(volumes)
    }

    /// Changes a volume's size. `owner` is `None` for the caller, and only an admin may name another.
    pub async fn resize_volume(
        &self,
        name: &str,
        owner: Option<&str>,
        size_bytes: u64,
    ) -> Result<api::VolumeView, Error> {
        let owner = owner.map(Into::into);
        let request = api::ResizeVolumeRequest { name: name.into(), owner, size_bytes };
        self.wait(rpc!(VolumesClient::resize_volume, request)).await
    }

    /// Removes a volume and deletes its data, unless a task uses it or waits for it. `owner` is as
    /// for [`resize_volume`](Self::resize_volume). It may fail with [`Error::CutOff`].
    pub async fn remove_volume(
        &self,
        name: &str,
        owner: Option<&str>,
    ) -> Result<api::VolumeView, Error> {
        let request = api::RemoveVolumeRequest { name: name.into(), owner: owner.map(Into::into) };
        self.once(rpc!(VolumesClient::remove_volume, request)).await
    }
}
