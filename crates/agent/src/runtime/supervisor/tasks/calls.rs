//! The agent's calls about one task: for its environment, its execs, and its stdin.

use std::time::Instant;

use allot_proto::v1::{WriteInputRequest, WriteInputResponse};
use nix::sys::epoll::{EpollEvent, EpollFlags};

use super::{INPUT, Key, TOKENS_PER_TASK, Tasks};
use crate::formats::call::Kind;
use crate::formats::{Answer, Call, Cause, ExecEnded, Notice};
use crate::runtime::stdin;

impl Tasks {
    pub fn on_call(&mut self, Call { number, task: id, kind }: Call) {
        let mut answer = Answer { number, ..Answer::default() };
        let key = self.by_id.get(&id).copied();
        let task = key.and_then(|key| self.live.get_mut(&key));
        match (kind, task) {
            (Some(Kind::WriteInput(request)), _) => return self.write_input(key, number, request),
            (Some(Kind::ReadEnvironment(())), Some(task)) if task.runs() => {
                answer.environment.clone_from(&task.environment);
            }
            (Some(Kind::ExecBegins(mark)), Some(task)) if task.runs() => {
                task.execs.add(mark, task.group.as_ref());
                // Otherwise a late exec could join the cgroup after it has gone to another task.
                task.may_reuse_cgroup = false;
                answer.environment.clone_from(&task.environment);
            }
            (Some(Kind::ExecEnded(ExecEnded { mark, has_survived })), Some(task)) => {
                task.execs.remove(mark, has_survived, task.group.as_ref());
            }
            (Some(Kind::Resize(size)), Some(task)) => {
                let terminal = task.input.as_ref().and_then(|it| it.writer.fd.as_ref());
                if terminal.is_none_or(|it| stdin::resize(it, size).is_err()) {
                    answer.error = Some(format!("task {id} has no terminal"));
                }
            }
            _ => answer.error = Some(format!("task {id} is not running")),
        }
        self.answer(answer);
    }

    fn answer(&mut self, answer: Answer) {
        if let Some(notices) = &mut self.notices {
            notices.push(Notice::Answer(answer));
        }
    }

    /// A new write replaces the one that waits, so that a task holds at most one.
    fn write_input(&mut self, key: Option<Key>, number: u64, request: WriteInputRequest) {
        key.into_iter().for_each(|key| self.end_waiting_write(key));
        let input = key.and_then(|key| self.live.get_mut(&key)?.input.as_mut());
        let Some((key, input)) = key.zip(input) else {
            // The task has ended, or has lost its stdin with an earlier supervisor.
            let input = WriteInputResponse { offset: request.offset, closed: true };
            return self.answer(Answer { number, input, ..Answer::default() });
        };
        let now = Instant::now();
        input.writer_heard = now;
        input.is_abandoned |= request.abandon;
        input.waiting = Some((number, request));
        self.continue_write(key);
        self.set_timer(key, now);
    }

    /// Writes more of the request that waits, and answers it if that completes it.
    pub(super) fn continue_write(&mut self, key: Key) {
        let Some(input) = self.live.get_mut(&key).and_then(|it| it.input.as_mut()) else { return };
        let Some((number, request)) = &input.waiting else { return };
        // The write may close the descriptor, which must not be watched then. See `unwatch`.
        let _ = input.writer.fd.as_ref().map(|fd| self.epoll.delete(fd));
        let error = match (input.writer.write(request), &input.writer.fd) {
            (Ok(false), Some(fd)) => {
                let event = EpollEvent::new(EpollFlags::EPOLLOUT, key * TOKENS_PER_TASK + INPUT);
                let Err(error) = self.epoll.add(fd, event) else { return };
                Some(format!("cannot wait to write the input: {error}"))
            }
            (written, _) => written.err(),
        };
        let answer =
            Answer { number: *number, error, input: input.writer.progress(), ..Answer::default() };
        input.waiting = None;
        self.answer(answer);
    }

    /// Answers the write that waits, if any, with the part that is written.
    pub(super) fn end_waiting_write(&mut self, key: Key) {
        let Some(input) = self.live.get_mut(&key).and_then(|it| it.input.as_mut()) else { return };
        let Some((number, _)) = input.waiting.take() else { return };
        let _ = input.writer.fd.as_ref().map(|fd| self.epoll.delete(fd));
        let input = input.writer.progress();
        self.answer(Answer { number, input, ..Answer::default() });
    }

    /// Stops the task if its input is abandoned, and it needs more.
    pub(super) fn check_input(&mut self, key: Key, now: Instant) {
        let Some(task) = self.live.get_mut(&key) else { return };
        let since = self.master_connected_since;
        let is_due =
            task.input.as_ref().and_then(|it| it.check_at(since)).is_some_and(|at| at <= now);
        let Some(input) = task.input.as_ref().filter(|_| is_due) else { return };
        let began = Instant::now();
        let is_needed = input.is_needed_by(|| task.processes());
        task.input.iter_mut().for_each(|input| input.checked(began));
        if is_needed {
            self.terminate(key, Cause::InputLost);
        }
    }

    /// No call outlives the agent that made it, and no exec either.
    pub(super) fn end_calls(&mut self) {
        for key in self.live.keys().copied().collect::<Vec<_>>() {
            self.end_waiting_write(key);
        }
        for task in self.live.values_mut() {
            task.execs.kill(task.group.as_ref());
            task.execs.marks.clear();
        }
    }
}
