//! The operator's calls about roles and reservations.

use allot_model::{Resources, RoleName, RoleSettings, RoleUpdate};
use allot_proto::v1 as api;

use super::{Client, Operator, all_pages};
use crate::Error;

impl Operator {
    /// Every role that has settings, frameworks, tasks or reservations, and the roles above them.
    pub async fn roles(&self) -> Result<Vec<api::RoleView>, Error> {
        let fetch = |page| self.read(rpc!(Client::list_roles, api::ListRolesRequest { page }));
        all_pages(fetch, |it| (it.roles, it.next_page_token)).await
    }

    /// Changes a role's settings, and returns them all once they are stored. Offers that the new
    /// settings would not have allowed are rescinded.
    pub async fn set_role(
        &self,
        role: &RoleName,
        update: RoleUpdate,
    ) -> Result<RoleSettings, Error> {
        let request = api::SetRoleRequest::from((role.clone(), update));
        let settings =
            self.wait(rpc!(Client::set_role, request)).await?.settings.unwrap_or_default();
        RoleSettings::try_from(settings)
            .map_err(|why| Error::Internal(format!("the master sent malformed settings: {why}")))
    }

    /// Resets a role's settings to the defaults. Its tasks, reservations and sub-roles stay. It may
    /// fail with [`Error::CutOff`].
    pub async fn remove_role(&self, role: &RoleName) -> Result<(), Error> {
        let request = api::RemoveRoleRequest { role: role.to_string() };
        self.once(rpc!(Client::remove_role, request)).await.map(drop)
    }

    /// Reserves resources for a role on the agent with this id or hostname. This replaces the
    /// role's earlier dynamic reservation there. Tasks of other roles that already use those
    /// resources keep them until they end.
    pub async fn reserve(
        &self,
        agent: &str,
        role: &RoleName,
        resources: Resources,
    ) -> Result<api::ReserveResponse, Error> {
        let resources = Some(resources.into());
        let request =
            api::ReserveRequest { agent: agent.into(), role: role.to_string(), resources };
        self.wait(rpc!(Client::reserve, request)).await
    }

    /// Removes a role's dynamic reservation on the agent with this id or hostname.
    /// It may fail with [`Error::CutOff`].
    pub async fn unreserve(
        &self,
        agent: &str,
        role: &RoleName,
    ) -> Result<api::UnreserveResponse, Error> {
        let request = api::UnreserveRequest { agent: agent.into(), role: role.to_string() };
        self.once(rpc!(Client::unreserve, request)).await
    }
}
