//! Conversions for the settings of roles, in `operator.proto`.

use allot_model::{
    Invalid, Limit, ResourceName, RoleName, RoleSettings, RoleUpdate, Weight, limits,
};

use crate::resources::counted;
use crate::v1;

impl From<Limit> for v1::Limit {
    fn from(limit: Limit) -> Self {
        Self { amounts: limit.iter().map(|(name, most)| (name.to_string(), most)).collect() }
    }
}

impl TryFrom<v1::Limit> for Limit {
    type Error = Invalid;

    fn try_from(message: v1::Limit) -> Result<Self, Invalid> {
        let count = message.amounts.len();
        Invalid::unless_within("limited resources", count, limits::CUSTOM_RESOURCES)?;
        let amounts = message.amounts.iter().map(|(text, &most)| {
            let name: ResourceName = text.parse()?;
            // Two spellings of one name would otherwise overwrite each other.
            if name.as_str() != text {
                return Err(Invalid::value("limited resource", text, "write it in lower case"));
            }
            Ok((name, most))
        });
        Self::new(amounts.collect::<Result<Vec<_>, _>>()?)
    }
}

impl From<RoleSettings> for v1::RoleSettings {
    fn from(settings: RoleSettings) -> Self {
        Self {
            weight_millis: settings.weight.thousandths(),
            guarantee: Some(settings.guarantee.into()),
            limit: Some(settings.limit.into()),
            revocable: settings.revocable,
        }
    }
}

impl TryFrom<v1::RoleSettings> for RoleSettings {
    type Error = Invalid;

    fn try_from(message: v1::RoleSettings) -> Result<Self, Invalid> {
        let mut settings = Self::default();
        settings.weight = Weight::from_thousandths(message.weight_millis)?;
        settings.guarantee = counted("a guarantee", message.guarantee.unwrap_or_default())?;
        settings.limit = message.limit.unwrap_or_default().try_into()?;
        settings.revocable = message.revocable;
        Ok(settings)
    }
}

impl From<(RoleName, RoleUpdate)> for v1::SetRoleRequest {
    fn from((role, update): (RoleName, RoleUpdate)) -> Self {
        Self {
            role: role.to_string(),
            weight_millis: update.weight.map(Weight::thousandths),
            guarantee: update.guarantee.map(Into::into),
            limit: update.limit.map(Into::into),
            revocable: update.revocable,
            force: update.force,
        }
    }
}

impl TryFrom<v1::SetRoleRequest> for (RoleName, RoleUpdate) {
    type Error = Invalid;

    fn try_from(message: v1::SetRoleRequest) -> Result<Self, Invalid> {
        let role = message.role.parse()?;
        let mut update = RoleUpdate::default();
        update.weight = message.weight_millis.map(Weight::from_thousandths).transpose()?;
        update.guarantee = message.guarantee.map(|it| counted("a guarantee", it)).transpose()?;
        update.limit = message.limit.map(Limit::try_from).transpose()?;
        update.revocable = message.revocable;
        update.force = message.force;
        Ok((role, update))
    }
}
