//! The `Volumes` service.

use allot_core::views::{PageRequest, VolumeState, VolumeView};
use allot_core::{Command, Done, VolumeAction, VolumeCommand};
use allot_model::{Principal, TokenKind, limits};
use allot_proto::v1::{self, volumes_server::Volumes};
use tonic::{Request, Response};
use tracing::info;

use super::{Answer, invalid, unexpected_answer};
use crate::access::Caller;
use crate::engine_handle::EngineHandle;

/// What a command counts as in the core's queue: its three names.
const COMMAND_BYTES: usize = 3 * limits::NAME_BYTES;

pub(crate) struct VolumesService {
    pub engine: EngineHandle,
}

fn principal(caller: &Caller) -> Option<Principal> {
    caller.grant().map(|it| it.principal.clone())
}

impl VolumesService {
    async fn change(
        &self,
        caller: Caller,
        owner: Option<String>,
        name: &str,
        action: VolumeAction,
    ) -> Answer<v1::VolumeView> {
        let owner = match owner.as_deref() {
            None => principal(&caller),
            Some("") => None,
            Some(other) => Some(other.parse().map_err(invalid)?),
        };
        let what = match action {
            VolumeAction::Create { .. } => "created",
            VolumeAction::Resize(_) => "resized",
            VolumeAction::Remove => "removed",
        };
        let name = name.parse().map_err(invalid)?;
        let command = caller.on_behalf(Command::Volume(VolumeCommand { owner, name, action }));
        match self.engine.command(command, COMMAND_BYTES).await? {
            Done::Volume(done) => {
                let principal = principal(&caller).map(|it| it.to_string());
                info!(principal, "volume {} ({}) is {what}", done.volume.name, done.volume.id);
                Ok(Response::new(view(*done)))
            }
            other => Err(unexpected_answer(&other)),
        }
    }
}

#[tonic::async_trait]
impl Volumes for VolumesService {
    async fn create_volume(
        &self,
        request: Request<v1::CreateVolumeRequest>,
    ) -> Answer<v1::VolumeView> {
        let caller = Caller::of(&request)?;
        let v1::CreateVolumeRequest { name, size_bytes, shared, group } = request.into_inner();
        let group = (!group.is_empty()).then(|| group.parse()).transpose().map_err(invalid)?;
        let action = VolumeAction::Create { size: size_bytes, shared, group };
        self.change(caller, None, &name, action).await
    }

    async fn list_volumes(
        &self,
        request: Request<v1::ListVolumesRequest>,
    ) -> Answer<v1::ListVolumesResponse> {
        let caller = Caller::of(&request)?;
        let v1::ListVolumesRequest { page, own_only } = request.into_inner();
        let sees_all = caller
            .grant()
            .is_none_or(|it| matches!(it.kind, TokenKind::Admin | TokenKind::ReadOnly));
        let owner = (own_only || !sees_all).then(|| principal(&caller));
        let v1::Page { size, token } = page.unwrap_or_default();
        let request = PageRequest { size: size as usize, token };
        let page = self.engine.read(move |at| Ok(at.core.list_volumes(owner.as_ref(), &request)));
        let page = page.await?;
        Ok(Response::new(v1::ListVolumesResponse {
            volumes: page.items.into_iter().map(view).collect(),
            next_page_token: page.next.unwrap_or_default(),
        }))
    }

    async fn resize_volume(
        &self,
        request: Request<v1::ResizeVolumeRequest>,
    ) -> Answer<v1::VolumeView> {
        let caller = Caller::of(&request)?;
        let v1::ResizeVolumeRequest { name, owner, size_bytes } = request.into_inner();
        self.change(caller, owner, &name, VolumeAction::Resize(size_bytes)).await
    }

    async fn remove_volume(
        &self,
        request: Request<v1::RemoveVolumeRequest>,
    ) -> Answer<v1::VolumeView> {
        let caller = Caller::of(&request)?;
        let v1::RemoveVolumeRequest { name, owner } = request.into_inner();
        self.change(caller, owner, &name, VolumeAction::Remove).await
    }
}

fn view(VolumeView { volume, state, used, tasks }: VolumeView) -> v1::VolumeView {
    let state = match state {
        VolumeState::Unplaced => v1::VolumeState::Unplaced,
        VolumeState::Idle => v1::VolumeState::Idle,
        VolumeState::InUse => v1::VolumeState::InUse,
        VolumeState::Overfull => v1::VolumeState::Overfull,
        VolumeState::AgentAway => v1::VolumeState::AgentAway,
        VolumeState::AgentGone => v1::VolumeState::AgentGone,
        VolumeState::Missing => v1::VolumeState::Missing,
        VolumeState::Removing => v1::VolumeState::Removing,
    };
    v1::VolumeView {
        volume: Some(volume.into()),
        state: state.into(),
        used_bytes: used,
        task_ids: tasks.iter().map(ToString::to_string).collect(),
    }
}
