//! What `any_order` adds for volumes: the commands, the agents' disks, and an owner's view of what
//! must still be there. The core's own invariants include that a volume has one writer.

use std::collections::{BTreeMap, BTreeSet};

use allot_core::views::PageRequest;
use allot_core::{
    Command, Core, Done, Input, Message, RequestId, SessionId, VolumeAction, VolumeCommand,
};
use allot_model::agent::{AgentInfo, Order, Report};
use allot_model::{AgentId, HeldVolume, Volume, VolumeId, VolumeName, VolumeReport, VolumeUse};

const NAMES: [&str; 3] = ["p", "q", "shared"];

#[derive(Default)]
pub struct Volumes {
    requests: u64,
    /// The last request to remove each name.
    removals: BTreeMap<VolumeName, u64>,
    /// Those that were confirmed, and that nobody has asked to remove since.
    kept: BTreeSet<VolumeName>,
    /// The directory of each of those that has one.
    directories: BTreeMap<VolumeName, VolumeId>,
    sessions: BTreeMap<u64, AgentId>,
    disks: BTreeMap<VolumeId, (AgentId, Volume)>,
    deleted: Vec<VolumeId>,
}

impl Volumes {
    /// The volumes of the demand with this number.
    pub fn uses(key: usize) -> Vec<VolumeUse> {
        let all: [&[(&str, bool)]; 6] = [
            &[("p", false)],
            &[("p", true)],
            &[],
            &[("q", false), ("shared", false)],
            &[("shared", false)],
            &[("p", false), ("q", true)],
        ];
        let uses = all[key % all.len()].iter();
        uses.map(|(name, read_only)| VolumeUse::new(name.parse().unwrap(), *read_only)).collect()
    }

    /// Gives the agent a disk, and returns what is on it.
    pub fn register(&mut self, session: u64, info: &mut AgentInfo) -> Vec<HeldVolume> {
        let disk = if session % 5 == 4 { "disk:1GiB" } else { "disk:4GiB" };
        info.resources += &disk.parse().unwrap();
        self.sessions.insert(session, info.id.clone());
        let own = self.disks.values().filter(|(agent, _)| *agent == info.id);
        own.map(|(_, volume)| HeldVolume { volume: volume.clone(), writers: Vec::new() }).collect()
    }

    pub fn input(&mut self, agent: SessionId, x: usize, y: usize) -> Option<Input> {
        let name: VolumeName = NAMES[x % NAMES.len()].parse().unwrap();
        self.requests += 1;
        let action = match y {
            0..=4 => VolumeAction::Create {
                size: 1 << 30,
                shared: name.as_str() == "shared",
                group: "g".parse().ok(),
            },
            5..=6 => VolumeAction::Resize((1 + x as u64) << 28),
            7..=8 => {
                let deleted = VolumeReport::Deleted(self.deleted.pop()?);
                return Some(Input::Agent(agent, Report::Volume(deleted)));
            }
            _ => {
                self.removals.insert(name.clone(), self.requests);
                self.kept.remove(&name);
                self.directories.remove(&name);
                VolumeAction::Remove
            }
        };
        let command = VolumeCommand { owner: None, name, action };
        Some(Input::Operator(RequestId(self.requests), Command::Volume(command)))
    }

    pub fn observe(&mut self, message: &Message) {
        match message {
            Message::Reply(request, Ok(Done::Volume(view))) => {
                let name = &view.volume.name;
                if self.removals.get(name).is_none_or(|removal| *removal < request.0) {
                    self.kept.insert(name.clone());
                }
            }
            Message::Agent(session, Order::Launch(launch)) => {
                launch.volumes.iter().for_each(|volume| self.mount(*session, volume));
            }
            Message::Agent(_, Order::Volume(volume)) if volume.is_removed => {
                assert!(self.removals.contains_key(&volume.name), "{volume:?} was not removed");
                self.disks.remove(&volume.id);
                self.deleted.push(volume.id.clone());
            }
            _ => {}
        }
    }

    /// Every task of a volume gets the same directory, on the same agent.
    fn mount(&mut self, session: SessionId, volume: &Volume) {
        let agent = &self.sessions[&session.0];
        let made = || (agent.clone(), Volume { is_made: true, ..volume.clone() });
        assert_eq!(self.disks.entry(volume.id.clone()).or_insert_with(made).0, *agent);
        if self.kept.contains(&volume.name) {
            let first = self.directories.entry(volume.name.clone());
            assert_eq!(*first.or_insert_with(|| volume.id.clone()), volume.id);
        }
    }

    pub fn check_none_is_lost(&self, core: &Core) {
        let listed = core.list_volumes(None, &PageRequest::default()).items;
        for name in &self.kept {
            let mut volumes = listed.iter().map(|it| &it.volume);
            let volume = volumes.find(|it| it.name == *name && !it.is_removed).expect("it is lost");
            assert!(self.directories.get(name).is_none_or(|id| *id == volume.id), "{volume:?}");
        }
    }
}
