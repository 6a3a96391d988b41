//! Tasks that avoid agents or name users. Every offer here is on the agent `a1`.

use super::*;

const FAILED: TaskState = TaskState::Ended(Outcome::Failed);

fn avoiding(id: &str, agents: &[&str]) -> Task {
    task(id).avoid(agents.iter().map(|agent| agent.parse().unwrap()))
}

impl State {
    /// As `sent`, with each demand's user and the agents that it avoids.
    fn sent_in_full(&mut self) -> Vec<String> {
        self.declare_changed_demand();
        let describe = |call| match call {
            Call::Declare(Demand { count, user, avoid, .. }) => {
                let user = user.map(|user| format!(" as {user}")).unwrap_or_default();
                format!("declare {count}{user} avoiding {avoid:?}")
            }
            Call::Accept(accept) => {
                let ids: Vec<_> = accept.launches.iter().map(|it| it.task.id.as_str()).collect();
                format!("accept {}", ids.join(" "))
            }
            other => format!("{other:?}"),
        };
        self.take_calls().into_iter().map(describe).collect()
    }
}

#[test]
fn thousands_of_retries_share_one_demand() {
    let mut state = State::fresh();
    for n in 0..5000 {
        state.submit(avoiding(&format!("t{n}"), &[&format!("other-{n}"), "bad"]));
    }
    assert_eq!(state.sent_in_full(), ["declare 5000 avoiding [bad]"]);
}

#[test]
fn a_retry_lets_others_go_first_on_the_agent_where_it_failed() {
    let mut state = State::fresh();
    state.submit(avoiding("retry", &["a1"]));
    state.submit(avoiding("other-retry", &["a2"]));
    state.submit(task("new"));
    assert_eq!(state.sent_in_full(), ["declare 3 avoiding []"]);
    state.get_offer(1, &[("queue", 3)]);
    assert_eq!(state.sent_in_full(), ["accept other-retry new", "declare 1 avoiding [a1]"]);
    // The master has found no better agent.
    state.get_offer(2, &[("queue", 1)]);
    assert_eq!(state.sent_in_full(), ["accept retry"]);
}

#[test]
fn the_master_hears_what_is_avoided_before_an_older_offer_is_accepted() {
    let mut state = State::fresh();
    let new = state.submit(task("new"));
    state.submit(avoiding("retry", &["a1"]));
    state.sent();
    state.kill(&new);
    state.get_offer(1, &[("queue", 1)]);
    assert_eq!(state.sent_in_full()[..2], ["declare 1 avoiding [a1]", "accept retry"]);
}

#[test]
fn a_stream_of_new_tasks_does_not_starve_a_retry_on_the_only_agent() {
    let mut state = State::fresh();
    state.submit(avoiding("retry", &["a1"]));
    let turn = (1..100).find(|&number| {
        state.submit(task(&format!("t{number}")));
        state.get_offer(number, &[("queue", 1)]);
        state.sent_in_full().contains(&"accept retry".to_string())
    });
    assert_eq!(turn, Some(65));
}

#[test]
fn an_end_names_the_agents_to_avoid_and_a_revocation_adds_none() {
    let revoked = TaskState::Ended(Outcome::Revoked);
    for (end, expected) in [(FAILED, "[a1, a0]"), (revoked, "[a0]")] {
        let mut state = State::fresh();
        state.submit(avoiding("a", &["a0"]).requeue(false));
        state.get_offer(1, &[("queue", 1)]);
        state.answer(1, Verdict::Accepted);
        state.update(status("a", 1, end));
        let Ok(Some(Delivery::Event(Event::TaskEnded { avoid, .. }))) = state.next_event() else {
            panic!("the task has not ended");
        };
        assert_eq!(format!("{avoid:?}"), expected);
    }
}

#[test]
fn a_dropped_task_is_run_again_elsewhere() {
    let mut state = State::fresh();
    state.submit(task("a"));
    state.get_offer(1, &[("queue", 1)]);
    state.answer(1, Verdict::Accepted);
    state.sent();
    state.update(status("a", 1, DROPPED));
    assert_eq!(state.sent_in_full().last().unwrap(), "declare 1 avoiding [a1]");
}

#[test]
fn tasks_that_are_counted_together_are_declared_one_user_at_a_time() {
    let mut state = State::fresh();
    let counted = |id| task(id).constraint("max 2 per hostname".parse().unwrap());
    let key = counted("any").common.requirements.key(&RoleName::default());
    state.submit(counted("a").user("alice"));
    state.submit(counted("b").user("bob"));
    assert_eq!(state.sent_in_full(), ["declare 2 as alice avoiding []"]);
    state.get_offer(1, &[(key.as_str(), 2)]);
    assert_eq!(state.sent_in_full(), ["accept a", "declare 1 as bob avoiding []"]);
}
