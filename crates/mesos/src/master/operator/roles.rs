//! The operator API's calls that read and change roles: weights, quotas and reservations.

use std::collections::{BTreeMap, HashMap};

use allot_core::Command;
use allot_core::extension::ReservationChange;
use allot_core::views::{FrameworkState, RoleView};
use allot_model::{
    FrameworkName, Invalid, Limit, Quantities, ResourceName, RoleName, RoleUpdate, Weight,
};
use tracing::warn;

use super::Writer;
use super::snapshot::{self, Scope, Snapshot};
use crate::http::Failure;
use crate::translate::cluster::{read_role, write_role};
use crate::translate::resources::{self, Holder, Parts};
use crate::translate::unsupported;
use crate::wire::operator as api;
use crate::wire::{Id, Scalar};

const ROLES_PER_CALL: usize = 1000;

pub fn weight(role: &RoleView) -> f64 {
    role.settings.weight.thousandths() as f64 / 1000.0
}

/// The frameworks that have subscribed to each role.
pub fn members(snapshot: &Snapshot) -> HashMap<&RoleName, Vec<&FrameworkName>> {
    let mut members = HashMap::<_, Vec<_>>::new();
    for it in snapshot.frameworks.iter().filter(|it| it.state != FrameworkState::Removed) {
        it.info.roles.iter().for_each(|role| members.entry(role).or_default().push(&it.info.name));
    }
    members
}

/// Leaves out ports, because the API shows them as ranges, and a role has only a count.
pub fn without_ports(amounts: &Quantities) -> Quantities {
    amounts.map(|name, amount| if *name == ResourceName::Ports { 0 } else { amount })
}

pub fn list(snapshot: &Snapshot) -> api::Roles {
    let mut members = members(snapshot);
    let roles = snapshot.roles.iter().map(|it| {
        let mut held = it.used.clone();
        held += &it.offered;
        api::Role {
            name: write_role(&it.name),
            weight: weight(it),
            frameworks: members.remove(&it.name).into_iter().flatten().map(Id::of).collect(),
            resources: resources::write(&without_ports(&held).into()),
        }
    });
    api::Roles { roles: roles.collect() }
}

pub fn weights(snapshot: &Snapshot) -> api::Weights {
    let set = snapshot.roles.iter().filter(|it| it.settings.weight != Weight::default());
    let infos = set.map(|it| api::WeightInfo { role: write_role(&it.name), weight: weight(it) });
    api::Weights { weight_infos: infos.collect() }
}

fn scalars<'a>(amounts: impl Iterator<Item = (&'a ResourceName, u64)>) -> BTreeMap<String, Scalar> {
    let write = |(name, amount)| {
        (ResourceName::to_string(name), Scalar { value: resources::scalar(name, amount) })
    };
    amounts.map(write).collect()
}

pub fn quota(snapshot: &Snapshot) -> api::Quota {
    let mut status = api::QuotaStatus::default();
    for RoleView { name, settings, .. } in &snapshot.roles {
        if !settings.guarantee.is_empty() || !settings.limit.is_empty() {
            status.configs.push(api::QuotaConfig {
                role: write_role(name),
                guarantees: scalars(settings.guarantee.iter()),
                limits: scalars(settings.limit.iter()),
            });
            status.infos.push(api::QuotaInfo {
                role: write_role(name),
                guarantee: resources::write(&settings.guarantee.clone().into()),
                force: None,
            });
        }
    }
    api::Quota { status }
}

fn quota_update(guarantee: Quantities, limit: Limit, force: bool) -> RoleUpdate {
    let mut update = RoleUpdate::default();
    update.guarantee = Some(guarantee);
    update.limit = Some(limit);
    update.force = force;
    update
}

/// A limit of zero is kept, because it forbids the resource.
fn read_limit<'a>(amounts: impl Iterator<Item = (&'a str, f64)>) -> Result<Limit, Invalid> {
    let mut limit = BTreeMap::new();
    for (text, value) in amounts {
        let name: ResourceName = text.parse()?;
        let amount = resources::amount(&name, value)?;
        if limit.insert(name, amount).is_some() {
            return Err(Invalid::value("resource", text, "it is named twice"));
        }
    }
    Limit::new(limit)
}

/// Sorts the items by role, which puts each role before its sub-roles.
fn by_role<T>(
    items: impl ExactSizeIterator<Item = Result<(String, T), Invalid>>,
) -> Result<BTreeMap<RoleName, T>, Invalid> {
    Invalid::unless_within("roles in one call", items.len(), ROLES_PER_CALL)?;
    let mut all = BTreeMap::new();
    for item in items {
        let (role, it) = item?;
        if all.insert(read_role(&role)?, it).is_some() {
            return Err(Invalid::value("role", &role, "it is named twice"));
        }
    }
    Ok(all)
}

impl Writer {
    pub async fn set_weights(&self, call: api::Weights) -> Result<(), Failure> {
        let read = |it: api::WeightInfo| {
            let mut update = RoleUpdate::default();
            update.weight = Some(format!("{:.3}", it.weight).parse()?);
            Ok((it.role, update))
        };
        self.set_roles(by_role(call.weight_infos.into_iter().map(read))?).await
    }

    pub async fn update_quota(&self, call: api::UpdateQuota) -> Result<(), Failure> {
        let force = call.force.unwrap_or(false);
        let read = |it: api::QuotaConfig| {
            let limit = read_limit(it.limits.iter().map(|(name, it)| (&**name, it.value)))?;
            Ok((it.role, quota_update(resources::quantities(&it.guarantees)?, limit, force)))
        };
        self.set_roles(by_role(call.quota_configs.into_iter().map(read))?).await
    }

    pub async fn set_quota(&self, call: api::QuotaInfo) -> Result<(), Failure> {
        let parts = Parts::read(&call.guarantee)?;
        let amounts = call.guarantee.iter().map(|it| Some((&*it.name, it.scalar?.value)));
        let amounts = amounts.collect::<Option<Vec<_>>>();
        let amounts = amounts.filter(|_| parts.0.keys().all(Option::is_none));
        let amounts = amounts.ok_or_else(|| {
            Failure::bad_request("a guarantee may have only unreserved scalar resources")
        })?;
        let limit = read_limit(amounts.into_iter())?;
        let force = call.force.unwrap_or(false);
        let update = quota_update(parts.total().amounts().clone(), limit, force);
        self.set_role(&read_role(&call.role)?, update).await
    }

    pub async fn remove_quota(&self, call: api::RemoveQuota) -> Result<(), Failure> {
        let update = quota_update(Quantities::default(), Limit::default(), false);
        self.set_role(&read_role(&call.role)?, update).await
    }

    async fn set_role(&self, role: &RoleName, update: RoleUpdate) -> Result<(), Failure> {
        self.command(Command::SetRole(role.clone(), update)).await
    }

    /// Applies all the updates. If one fails, it undoes those that it has applied.
    async fn set_roles(&self, updates: BTreeMap<RoleName, RoleUpdate>) -> Result<(), Failure> {
        let before = snapshot::take(&self.leader, Scope::Roles).await?.roles;
        let mut made = Vec::new();
        let mut again = Vec::new();
        for (role, update) in &updates {
            match self.set_role(role, update.clone()).await {
                Ok(()) => made.push(role),
                Err(_) => again.push(role),
            }
        }
        // Retry failures in reverse: guarantees must be raised from the top, and lowered from
        // below.
        for role in again.into_iter().rev() {
            let Err(failure) = self.set_role(role, updates[role].clone()).await else {
                made.push(role);
                continue;
            };
            for role in made.into_iter().rev() {
                let old = before.iter().find(|it| it.name == *role).map(|it| it.settings.clone());
                let old = old.unwrap_or_default();
                let mut update = quota_update(old.guarantee, old.limit, true);
                update.weight = Some(old.weight);
                if let Err(Failure(_, why)) = self.set_role(role, update).await {
                    warn!("role {role} keeps its part of an update that was refused: {why}");
                }
            }
            return Err(failure);
        }
        Ok(())
    }

    pub async fn reserve(&self, call: api::Reserve, adds: bool) -> Result<(), Failure> {
        if !call.source.is_empty() {
            return Err(
                unsupported("'source' for a reservation; unreserve, and then reserve").into()
            );
        }
        let change = |(holder, resources)| match holder {
            Some(Holder { role, dynamic: true }) => Ok(ReservationChange { role, resources, adds }),
            _ => Err(Failure::bad_request("every resource must carry a dynamic reservation")),
        };
        let changes: Vec<_> =
            Parts::read(&call.resources)?.0.into_iter().map(change).collect::<Result<_, _>>()?;
        if changes.is_empty() {
            return Err(Failure::bad_request("no resources are named"));
        }
        let agent = self.agent(&call.agent_id).await?.0.info.id.clone();
        self.command(Command::ChangeReservations { agent, changes }).await
    }
}
