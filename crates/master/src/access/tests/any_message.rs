//! Sends arbitrary messages to every RPC, and checks that the master runs on with its invariants
//! intact.
//!
//! Messages are made from the API's descriptors, so a new field or RPC is covered unasked. Their
//! values are mostly such as would pass, or few would get beyond the first check.

use std::collections::BTreeMap;

use allot_proto::v1::TaskState;
use prost::encoding::{WireType, encode_key, encode_varint};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, MethodDescriptorProto};
use tokio::sync::mpsc::UnboundedSender;
use tokio_stream::StreamExt;

use super::{Site, descriptors, framed, methods};

/// The fields without which little would pass, and the messages that streams mostly carry.
const NEEDED: &str = "id info instance_id name hostname resources isolation task command argv \
    launches offer_id key shape count cpu_millis role task_id state sequence agent framework";
const COMMON: &str = "declare accept acknowledge update heartbeat";
const ODD_TEXTS: [&str; 6] =
    ["", "../x", "é\n\0", "a/b/c/d/e/f/g/h/i", "o1-18446744073709551616", "e1-1"];
const ODD_NUMBERS: [u64; 6] = [0, 65536, u32::MAX as u64, 1 << 60, i64::MAX as u64, u64::MAX];

struct Maker {
    messages: BTreeMap<String, DescriptorProto>,
    random: fastrand::Rng,
    /// Of a hundred values, this many are odd.
    oddness: u8,
    /// The ids of those that are out.
    offers: Vec<String>,
}

fn index(scope: &str, messages: &[DescriptorProto], all: &mut BTreeMap<String, DescriptorProto>) {
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        index(&name, &message.nested_type, all);
        all.insert(name, message.clone());
    }
}

impl Maker {
    fn is_odd(&mut self) -> bool {
        self.random.u8(..100) < self.oddness
    }

    /// `first` picks the first of a oneof, with which a stream must begin.
    fn message(&mut self, name: &str, first: bool) -> Vec<u8> {
        let (fields, mut bytes) = (self.messages[name].field.clone(), Vec::new());
        let choices: Vec<_> =
            fields.iter().filter(|it| it.oneof_index.is_some() && !it.proto3_optional()).collect();
        let common = choices.iter().filter(|it| COMMON.split(' ').any(|name| name == it.name()));
        let common =
            self.random.choice(Vec::from_iter(common)).filter(|_| self.random.u8(..8) != 0);
        let chosen =
            match name.ends_with("Call") || name.ends_with("Report") || name.ends_with("Request") {
                _ if first => choices.first(),
                true => common.or(self.random.choice(&choices)),
                false => self.random.choice(&choices).filter(|_| self.is_odd()),
            };
        for field in &fields {
            let is_needed = NEEDED.split_whitespace().any(|name| name == field.name());
            let times = match field.label() {
                _ if choices.contains(&field) => usize::from(chosen == Some(&field)),
                _ if self.is_odd() => self.random.usize(..3),
                Label::Repeated if is_needed => self.random.usize(1..3),
                _ => usize::from(is_needed),
            };
            (0..times).for_each(|_| self.field(field, &mut bytes));
        }
        bytes
    }

    fn field(&mut self, field: &prost_types::FieldDescriptorProto, bytes: &mut Vec<u8>) {
        let (number, is_odd) = (field.number() as u32, self.is_odd());
        let content = match field.r#type() {
            Type::Message => self.message(field.type_name(), false),
            Type::String | Type::Bytes if is_odd => self.random.choice(ODD_TEXTS).unwrap().into(),
            Type::String if field.name() == "role" && self.random.u8(..4) != 0 => "default".into(),
            Type::String if field.name() == "id" => format!("n{}", self.random.u8(..40)).into(),
            Type::String if field.name() == "offer_id" => {
                self.random.choice(&self.offers).map_or("o1-1", |it| it).into()
            }
            Type::String | Type::Bytes => format!("n{}", self.random.u8(..6)).into(),
            Type::Double => {
                encode_key(number, WireType::SixtyFourBit, bytes);
                return bytes.extend(self.random.u64(..).to_le_bytes());
            }
            _ => {
                encode_key(number, WireType::Varint, bytes);
                let usual = match field.name() {
                    "state" => {
                        self.random.choice([TaskState::Running, TaskState::Finished]).unwrap()
                            as u64
                    }
                    name if name.ends_with("millis") => 1000 * self.random.u64(1..3),
                    _ => self.random.u64(1..4),
                };
                return encode_varint(
                    if is_odd { self.random.choice(ODD_NUMBERS).unwrap() } else { usual },
                    bytes,
                );
            }
        };
        encode_key(number, WireType::LengthDelimited, bytes);
        encode_varint(content.len() as u64, bytes);
        bytes.extend(content);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn no_message_stops_the_master_or_breaks_its_invariants() {
    let mut messages = BTreeMap::new();
    descriptors()
        .iter()
        .for_each(|it| index(&format!(".{}", it.package()), &it.message_type, &mut messages));
    let (methods, mut launched) = (methods(), 0);
    let (streams, calls): (Vec<_>, Vec<_>) =
        methods.iter().partition(|(_, it)| it.client_streaming());
    for seed in 0..12 {
        let (site, random) =
            (Site::new(seed % 4 == 3, |_| {}).await, fastrand::Rng::with_seed(seed));
        let mut maker = Maker {
            offers: Vec::new(),
            messages: messages.clone(),
            random,
            oddness: [1, 5, 25][seed as usize % 3],
        };
        let token = format!("Bearer {}", site.admin);
        let mut open: Vec<(UnboundedSender<Vec<u8>>, &MethodDescriptorProto, _)> = Vec::new();
        for step in 0..1000 {
            if step % 25 == 0 {
                let (path, method) = streams[step / 25 % streams.len()];
                let (sender, queued) = tokio::sync::mpsc::unbounded_channel::<Vec<u8>>();
                sender.send(framed(&[maker.message(method.input_type(), true)])).unwrap();
                let body = tokio_stream::wrappers::UnboundedReceiverStream::new(queued)
                    .map(Ok::<_, std::io::Error>);
                let request = axum::http::Request::post(path).header("authorization", &token);
                let request = request.body(axum::body::Body::from_stream(body)).unwrap();
                open.push((
                    sender,
                    method,
                    tower::ServiceExt::oneshot(site.routes.clone(), request).await,
                ));
            } else if step % 4 == 0 {
                let (path, method) = *maker.random.choice(&calls).unwrap();
                let mut message = maker.message(method.input_type(), false);
                if maker.is_odd() {
                    message.insert(maker.random.usize(..=message.len()), maker.random.u8(..));
                }
                // These wait for an agent's answer, which never comes.
                if !path.contains("/Read") || maker.oddness == 25 {
                    site.send(path, &[("authorization", &token)], framed(&[message])).await;
                }
            } else if !maker.offers.is_empty() && maker.random.bool() {
                // Whose the offer is does not show, so all frameworks try.
                let (calls, mut accept) = (&messages[".allot.v1.SchedulerCall"].field, Vec::new());
                maker.field(calls.iter().find(|it| it.name() == "accept").unwrap(), &mut accept);
                for (sender, ..) in open.iter().filter(|it| it.1.input_type().ends_with("Call")) {
                    let _ = sender.send(framed(std::slice::from_ref(&accept)));
                }
            } else {
                open.retain(|it| !it.0.is_closed());
                let Some((sender, method, _)) = maker.random.choice(&open) else { continue };
                let _ = sender.send(framed(&[maker.message(method.input_type(), false)]));
            }
            let offers =
                site.engine.read(|at| at.core.list_offers(at.now, &Default::default())).await;
            maker.offers =
                offers.iter().flat_map(|it| &it.items).map(|it| it.offer.id.to_string()).collect();
            let books = site.engine.read(|at| Ok(at.core.check_invariants())).await;
            assert!(matches!(books, Ok(Ok(()))), "seed {seed}, step {step}: {books:?}");
        }
        let tasks = |at: crate::engine_handle::ReadContext<'_>| {
            Ok(at.core.list_tasks(&Default::default(), &Default::default()))
        };
        launched += site.engine.read(tasks).await.unwrap().items.len();
    }
    assert!(launched >= 10, "only {launched} messages got as far as a launch");
}
