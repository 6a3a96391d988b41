//! A framework's validated description: its `FrameworkInfo`, roles and offer constraints.

use std::collections::BTreeSet;

use allot_model::scheduler::{self, Call};
use allot_model::{FrameworkName, Grant, Invalid, Quantities, RoleName, TokenKind, limits};

use super::constraints::Constraints;
use crate::json;
use crate::translate::resources::{self, ReservationFormat};
use crate::translate::task::Launcher;
use crate::wire::scheduler::Subscribe;
use crate::wire::{self, CapabilityType, FrameworkInfo, Id};

/// The limit on a `FrameworkInfo`, which is stored, and sent along with each task.
const INFO_BYTES: usize = 16 * 1024;

pub struct Profile {
    pub id: FrameworkName,
    pub info: FrameworkInfo,
    pub roles: Vec<Role>,
    /// The role that the core is given if the framework has none.
    default_role: RoleName,
    /// Whether its token names no task user, so that each agent uses its default.
    has_no_user: bool,
}

pub struct Role {
    /// The framework's own name for the role, such as `*`.
    pub alias: String,
    pub name: RoleName,
    pub starts_suppressed: bool,
    /// An offer must contain at least one of these, if there are any.
    pub minimums: Vec<Quantities>,
    pub constraints: Constraints,
}

impl Profile {
    pub fn read(
        id: FrameworkName,
        call: Subscribe,
        grant: Option<&Grant>,
    ) -> Result<Self, Invalid> {
        let info = FrameworkInfo { id: Some(Id::of(&id)), ..call.framework_info };
        let failover_timeout =
            info.failover_timeout.map(|it| wire::at_most_a_year(it).as_secs_f64());
        let info = FrameworkInfo { failover_timeout, ..info };
        Invalid::unless_within("bytes in framework_info", json::write(&info).len(), INFO_BYTES)?;
        let role = info.role.as_deref().unwrap_or("*");
        let aliases = match info.can(CapabilityType::MultiRole) {
            true if role != "*" => {
                return Err(Invalid::new("with MULTI_ROLE, set 'roles' and not 'role'"));
            }
            true => info.roles.clone(),
            false if info.roles.is_empty() => vec![role.into()],
            false => return Err(Invalid::new("'roles' needs the capability MULTI_ROLE")),
        };
        Invalid::unless_within("roles", aliases.len(), limits::ROLES_PER_FRAMEWORK)?;
        let mut constraints = call.offer_constraints.unwrap_or_default().role_constraints;
        if let Some(other) =
            call.suppressed_roles.iter().chain(constraints.keys()).find(|it| !aliases.contains(it))
        {
            return Err(not_subscribed(other));
        }
        let default_role = grant.and_then(|it| it.roles.first().cloned()).unwrap_or_default();
        let mut roles = Vec::new();
        let mut names = BTreeSet::new();
        for alias in aliases {
            let name = if alias == "*" { default_role.clone() } else { alias.parse()? };
            if !names.insert(name.clone()) {
                return Err(Invalid::new(format!("the role {name} is given twice")));
            }
            let filters =
                info.offer_filters.get(&alias).and_then(|it| it.min_allocatable_resources.as_ref());
            let minimums = filters.into_iter().flat_map(|it| &it.quantities);
            roles.push(Role {
                name,
                starts_suppressed: call.suppressed_roles.contains(&alias),
                minimums: minimums
                    .map(|it| resources::quantities(&it.quantities))
                    .collect::<Result<_, _>>()?,
                constraints: Constraints::read(constraints.remove(&alias).unwrap_or_default())?,
                alias,
            });
        }
        let has_no_user =
            grant.is_some_and(|it| it.kind != TokenKind::Admin && it.task_users.is_empty());
        Ok(Self { id, info, roles, default_role, has_no_user })
    }

    pub fn for_core(&self) -> scheduler::FrameworkInfo {
        let mut roles: Vec<_> = self.roles.iter().map(|it| it.name.clone()).collect();
        if roles.is_empty() {
            roles.push(self.default_role.clone());
        }
        scheduler::FrameworkInfo {
            name: self.id.clone(),
            roles,
            failover_timeout: wire::at_most_a_year(self.info.failover_timeout.unwrap_or(0.0)),
            gateway: Some(allot_model::GatewayFramework {
                annotation: json::write(&self.info).into(),
                // Mesos frameworks fill their offers completely, and leave nothing for overhead.
                overcommits_overhead: true,
            }),
        }
    }

    /// The roles with these aliases, or all if there are none.
    pub fn roles_called(&self, aliases: &[String]) -> Result<Vec<&Role>, Invalid> {
        if aliases.is_empty() {
            return Ok(self.roles.iter().collect());
        }
        Invalid::unless_within("roles", aliases.len(), limits::ROLES_PER_FRAMEWORK)?;
        let find = |alias: &String| {
            self.roles.iter().find(|it| it.alias == *alias).ok_or_else(|| not_subscribed(alias))
        };
        aliases.iter().map(find).collect()
    }

    pub fn format(&self) -> ReservationFormat {
        if self.info.can(CapabilityType::ReservationRefinement) {
            ReservationFormat::New
        } else {
            ReservationFormat::Old
        }
    }

    pub fn launcher(&self) -> Launcher<'_> {
        Launcher {
            framework: &self.info,
            user: Some(&*self.info.user).filter(|_| !self.has_no_user),
        }
    }
}

impl Role {
    /// The core takes only one minimum, so it gets the least of all of them for each resource.
    pub fn revive(&self) -> Call {
        let common = self.minimums.iter().cloned().reduce(|one, other| one.least(&other));
        Call::Revive { roles: vec![self.name.clone()], minimum: common.filter(|it| !it.is_empty()) }
    }
}

fn not_subscribed(alias: &str) -> Invalid {
    Invalid::value("role", alias, "the framework did not subscribe with it")
}
