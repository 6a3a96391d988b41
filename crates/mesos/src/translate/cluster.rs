//! Converts roles, frameworks, agents, offers and the master to their Mesos messages.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use allot_core::extension::OfferDetails;
use allot_model::{DrainWindow, Invalid, RoleName, agent, limits, scheduler};

use super::resources::{self, Parts, ReservationFormat};
use crate::wire::{Address, AgentInfo, FrameworkInfo, Id, MasterInfo, Offer, Unavailability, Url};
use crate::{VERSION, json};

/// The first segment of an agent's paths, and its name in a `pid`.
pub const AGENT_PROCESS: &str = "/slave(1)";
/// Mesos's default port, shown for an agent that does not serve the Mesos API.
const AGENT_PORT: u16 = 5051;

/// `*` is the role `default`.
pub fn read_role(text: &str) -> Result<RoleName, Invalid> {
    if text == "*" { Ok(RoleName::default()) } else { text.parse() }
}

pub fn write_role(role: &RoleName) -> String {
    if *role == RoleName::default() { "*".into() } else { role.to_string() }
}

/// A Mesos framework's own description, or an equivalent for a native one, whose id is its name.
pub fn framework_info(info: &scheduler::FrameworkInfo) -> FrameworkInfo {
    let described = info.gateway.as_ref().and_then(|it| json::read(&it.annotation).ok());
    described.unwrap_or_else(|| FrameworkInfo {
        name: info.name.to_string(),
        id: Some(Id::of(&info.name)),
        failover_timeout: Some(info.failover_timeout.as_secs_f64()),
        roles: info.roles.iter().map(write_role).collect(),
        ..FrameworkInfo::default()
    })
}

/// `address` is a `host:port`.
pub fn master_info(id: String, address: &str) -> MasterInfo {
    let (host, port) = address.rsplit_once(':').unwrap_or((address, ""));
    let hostname = host.trim_matches(['[', ']']).to_string();
    let port = port.parse().unwrap_or(0);
    let ip = hostname.parse::<IpAddr>().ok();
    MasterInfo {
        id,
        ip: if let Some(IpAddr::V4(ip)) = ip { u32::from_le_bytes(ip.octets()) } else { 0 },
        port,
        pid: format!("master@{address}"),
        address: Address {
            hostname: Some(hostname.clone()),
            ip: ip.map(|it| it.to_string()),
            port,
        },
        hostname,
        version: VERSION.into(),
    }
}

/// The IP address of the agent's Mesos port, unless it listens on all addresses or not at all.
pub fn agent_ip(info: &agent::AgentInfo) -> Option<IpAddr> {
    info.mesos_address.map(|it| it.ip()).filter(|ip| !ip.is_unspecified())
}

/// Clients connect to this name. So an agent with a loopback address of its own, as under `allot
/// dev`, is named by that address.
pub fn agent_hostname(info: &agent::AgentInfo) -> String {
    match agent_ip(info) {
        Some(IpAddr::V4(ip)) if ip.is_loopback() && ip != Ipv4Addr::LOCALHOST => ip.to_string(),
        _ => info.hostname.to_string(),
    }
}

pub fn agent_port(info: &agent::AgentInfo) -> u16 {
    info.mesos_address.map_or(AGENT_PORT, |it| it.port())
}

pub fn agent_pid(info: &agent::AgentInfo) -> String {
    match agent_ip(info) {
        Some(ip) => format!("slave(1)@{}", SocketAddr::new(ip, agent_port(info))),
        None => format!("slave(1)@{}:{}", info.hostname, agent_port(info)),
    }
}

pub fn agent_url(info: &agent::AgentInfo) -> Option<Url> {
    let hostname = agent_hostname(info);
    let port = info.mesos_address?.port();
    // Clients build addresses from `ip` alone.
    let ip = Some(agent_ip(info).map_or(hostname.clone(), |ip| ip.to_string()));
    let address = Address { hostname: Some(hostname), ip, port };
    Some(Url { scheme: "http".into(), address, path: AGENT_PROCESS.into() })
}

pub fn agent_info(info: &agent::AgentInfo) -> AgentInfo {
    let fixed =
        info.reservations.iter().map(|(role, resources)| allot_core::views::ReservationView {
            role: role.clone(),
            agent: info.id.clone(),
            hostname: info.hostname.clone(),
            resources: resources.clone(),
            dynamic: false,
        });
    AgentInfo {
        hostname: agent_hostname(info),
        port: agent_port(info),
        id: Id::of(&info.id),
        resources: Parts::of(&info.resources, &fixed.collect::<Vec<_>>())
            .write(ReservationFormat::Both),
        attributes: resources::attributes(&info.attributes),
    }
}

/// A drain lasts until its expected end, or else its deadline. With neither, or with the longest
/// possible deadline, it has no duration.
pub fn unavailability(window: DrainWindow) -> Unavailability {
    let DrainWindow { start, deadline, expected_end } = window;
    let span = expected_end.or(deadline).map(|end| end.since(start));
    let span = span.filter(|it| !it.is_zero() && *it < limits::TIMEOUT);
    Unavailability { start: start.into(), duration: span.map(Into::into) }
}

/// The caller fills in `executor_ids` and `allocation_info`.
pub fn offer(details: &OfferDetails, framework: &str, format: ReservationFormat) -> Offer {
    let OfferDetails { offer, agent, reserved } = details;
    Offer {
        id: Id::of(offer.id),
        framework_id: Id::of(framework),
        agent_id: Id::of(&offer.agent),
        hostname: agent_hostname(&agent.info),
        url: agent_url(&agent.info),
        resources: Parts::of(&offer.resources, reserved).write(format),
        attributes: resources::attributes(&offer.attributes),
        unavailability: offer.drain.map(unavailability),
        ..Offer::default()
    }
}
