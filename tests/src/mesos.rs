//! A client of the Mesos HTTP API that knows only what is on the wire.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read};
use std::time::Instant;

use serde_json::{Value, json};
use ureq::http::{HeaderMap, Request, Response};

use crate::DEADLINE;

pub const JSON: (&str, &str) = ("content-type", "application/json");

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    /// Asserts the status, and that the body holds `text`.
    #[track_caller]
    pub fn is(&self, status: u16, text: &str) {
        assert!(
            self.status == status && self.text.contains(text),
            "expected {status} {text:?}: {self:?}"
        );
    }

    /// Asserts the status 200, and parses the body.
    #[track_caller]
    pub fn json(&self) -> Value {
        self.is(200, "");
        serde_json::from_str(&self.text).unwrap()
    }
}

fn send(method: &str, url: &str, headers: &[(&str, &str)], body: &[u8]) -> Response<ureq::Body> {
    let config =
        ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
    let agent: ureq::Agent = config.timeout_recv_response(Some(DEADLINE)).build().into();
    let request = Request::builder().method(method).uri(format!("http://{url}"));
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    let sent = if method == "GET" {
        agent.run(request.body(()).unwrap())
    } else {
        agent.run(request.body(body).unwrap())
    };
    sent.unwrap_or_else(|why| panic!("{method} {url}: {why}"))
}

fn whole(response: Response<ureq::Body>) -> Reply {
    let (head, mut body) = response.into_parts();
    Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        text: body.read_to_string().unwrap(),
    }
}

/// `url` is `host:port/path`. Redirects are not followed.
pub fn request(method: &str, url: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
    whole(send(method, url, headers, body))
}

pub fn get(url: &str) -> Reply {
    request("GET", url, &[], &[])
}

pub fn post(url: &str, call: &Value) -> Reply {
    request("POST", url, &[JSON], call.to_string().as_bytes())
}

/// A subscription's events. Dropping it closes the connection.
pub struct Events {
    pub headers: HeaderMap,
    reader: BufReader<ureq::BodyReader<'static>>,
    /// Read while waiting for something else.
    pub skipped: VecDeque<Value>,
}

impl Events {
    /// Gives the reply if its status is not 200.
    pub fn open(url: &str, headers: &[(&str, &str)], call: &Value) -> Result<Self, Box<Reply>> {
        let response = send("POST", url, &[&[JSON], headers].concat(), call.to_string().as_bytes());
        if response.status() != 200 {
            return Err(Box::new(whole(response)));
        }
        let (head, body) = response.into_parts();
        Ok(Self {
            headers: head.headers,
            reader: BufReader::new(body.into_reader()),
            skipped: VecDeque::new(),
        })
    }

    /// The next record from the connection, a heartbeat included. `None` at its end.
    pub fn read(&mut self) -> Option<Value> {
        let mut length = String::new();
        self.reader.read_line(&mut length).ok().filter(|&bytes| bytes != 0)?;
        let mut record = vec![0; length.trim_end().parse().unwrap()];
        self.reader.read_exact(&mut record).ok()?;
        assert!(record.is_ascii() && !record.contains(&b'\n'));
        Some(serde_json::from_slice(&record).unwrap())
    }

    /// Takes the first event that is `wanted`, and keeps the others for later.
    #[track_caller]
    pub fn find(&mut self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        if let Some(at) = self.skipped.iter().position(&wanted) {
            return self.skipped.remove(at).unwrap();
        }
        let began = Instant::now();
        while let Some(event) = self.read().filter(|_| began.elapsed() < DEADLINE) {
            if wanted(&event) {
                return event;
            }
            self.skipped.extend(Some(event).filter(|it| it["type"] != "HEARTBEAT"));
        }
        panic!("the stream ended or ran out of time before {what}; it had {:#?}", self.skipped);
    }

    /// The payload of the first event of this type.
    #[track_caller]
    pub fn take(&mut self, kind: &str) -> Value {
        self.find(kind, |it| it["type"] == kind)[kind.to_lowercase()].take()
    }
}

/// A subscribed framework.
pub struct Scheduler {
    pub id: String,
    pub stream_id: String,
    pub url: String,
    pub events: Events,
}

impl Scheduler {
    /// `info` is its `framework_info`, to which a `user` and a `name` are added if it has none.
    pub fn subscribe_call(mut info: Value) -> Value {
        for (field, usual) in [("user", ""), ("name", "test")] {
            info.as_object_mut().unwrap().entry(field).or_insert(usual.into());
        }
        json!({"type": "SUBSCRIBE", "framework_id": info["id"], "subscribe": {"framework_info": info}})
    }

    #[track_caller]
    pub fn subscribe(master: &str, info: Value) -> Self {
        let url = format!("{master}/api/v1/scheduler");
        let mut events = Events::open(&url, &[], &Self::subscribe_call(info)).unwrap();
        let id = events.take("SUBSCRIBED")["framework_id"]["value"].as_str().unwrap().into();
        let stream_id = events.headers["mesos-stream-id"].to_str().unwrap().into();
        Self { id, stream_id, url, events }
    }

    pub fn try_call(&self, kind: &str, payload: Value) -> Reply {
        let call =
            json!({"type": kind, "framework_id": {"value": self.id}, kind.to_lowercase(): payload});
        request(
            "POST",
            &self.url,
            &[JSON, ("mesos-stream-id", &self.stream_id)],
            call.to_string().as_bytes(),
        )
    }

    #[track_caller]
    pub fn call(&self, kind: &str, payload: Value) {
        self.try_call(kind, payload).is(202, "");
    }

    /// The next offer that is not known to be rescinded.
    #[track_caller]
    pub fn offer(&mut self) -> Value {
        loop {
            let mut event = self.events.find("an offer", |it| it["type"] == "OFFERS");
            let offers = event["offers"]["offers"].as_array_mut().unwrap();
            let offer = offers.remove(0);
            if !offers.is_empty() {
                self.events.skipped.push_front(event);
            }
            if self.events.skipped.iter().all(|it| it["rescind"]["offer_id"] != offer["id"]) {
                return offer;
            }
        }
    }

    /// Applies operations, with no filter on what they leave.
    #[track_caller]
    pub fn accept(&self, offer: &Value, operations: Value) {
        self.call("ACCEPT", json!({"offer_ids": [offer["id"]], "operations": operations, "filters": {"refuse_seconds": 0}}));
    }

    #[track_caller]
    pub fn launch(&self, offer: &Value, tasks: &[Value]) {
        self.accept(offer, json!([{"type": "LAUNCH", "launch": {"task_infos": tasks}}]));
    }

    /// The task's next status, which is left unacknowledged.
    #[track_caller]
    pub fn status(&mut self, task: &str) -> Value {
        let is_of_task = |it: &Value| it["update"]["status"]["task_id"]["value"] == task;
        self.events.find(&format!("an update of {task}"), is_of_task)["update"]["status"].take()
    }

    #[track_caller]
    pub fn acknowledge(&self, status: &Value) {
        if status["uuid"].is_string() {
            let payload = json!({"agent_id": status["agent_id"], "task_id": status["task_id"], "uuid": status["uuid"]});
            self.call("ACKNOWLEDGE", payload);
        }
    }

    /// Acknowledges the task's updates up to the one with this state. Panics if it ends otherwise.
    #[track_caller]
    pub fn until(&mut self, task: &str, state: &str) -> Value {
        loop {
            let status = self.status(task);
            self.acknowledge(&status);
            if status["state"] == state {
                return status;
            }
            let goes_on = ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLING"];
            assert!(
                goes_on.contains(&status["state"].as_str().unwrap()),
                "expected {state}: {status:#}"
            );
        }
    }
}

pub fn scalar(name: &str, value: f64) -> Value {
    json!({"name": name, "type": "SCALAR", "scalar": {"value": value}})
}

/// The sum of an offer's scalars with this name.
pub fn amount(offer: &Value, name: &str) -> f64 {
    let named = offer["resources"].as_array().unwrap().iter().filter(|it| it["name"] == name);
    named.map(|it| it["scalar"]["value"].as_f64().unwrap()).sum()
}

/// A task for the offer's agent that runs a shell command. `mem` is in MiB.
pub fn task(offer: &Value, id: &str, (cpus, mem): (f64, f64), command: &str) -> Value {
    json!({
        "name": id,
        "task_id": {"value": id},
        "agent_id": offer["agent_id"],
        "resources": [scalar("cpus", cpus), scalar("mem", mem)],
        "command": {"value": command},
    })
}
