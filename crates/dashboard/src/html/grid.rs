//! The grid of a run's indices. It never has more than `CELLS` cells: in a larger run, each cell is
//! a block of indices that leads to a grid of its own.

use std::ops::Range;

use allot_sdk::api::{IndexRange, JobRun};
use maud::{Markup, html};

use super::format::number;

const CELLS: u64 = 400;
const SMALLEST_BLOCK: u64 = 100;

/// In the order in which they decide the look of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IndexState {
    Failed,
    Running,
    Pending,
    Succeeded,
    LeftOut,
    /// An earlier run keeps only its failed indices and its totals.
    NotKept,
}

impl IndexState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Running => "running",
            Self::Pending => "not started",
            Self::Succeeded => "succeeded",
            Self::LeftOut => "left out",
            Self::NotKept => "outcome not kept",
        }
    }

    fn class(self) -> &'static str {
        match self {
            Self::Failed => "bad",
            Self::Running => "busy",
            Self::Pending => "pending",
            Self::Succeeded => "good",
            Self::LeftOut | Self::NotKept => "idle",
        }
    }
}

/// How many indices of the sorted `ranges` lie in `window`.
fn overlap(ranges: &[IndexRange], window: &Range<u64>) -> u64 {
    let first = ranges.partition_point(|it| it.last < window.start);
    let inside = ranges[first..].iter().take_while(|it| it.first < window.end);
    inside.map(|it| it.last.min(window.end - 1) + 1 - it.first.max(window.start)).sum()
}

/// The state of each index of a run, or of one step of it.
pub struct Grid<'a> {
    listed: [(IndexState, &'a [IndexRange]); 4],
    /// The state of an index that is not listed.
    rest: IndexState,
    /// One more than the highest index.
    pub end: u64,
}

impl<'a> Grid<'a> {
    pub fn of(run: &'a JobRun) -> Self {
        let listed = [
            (IndexState::Failed, &run.failed[..]),
            (IndexState::Running, &run.running[..]),
            (IndexState::Pending, &run.pending[..]),
            (IndexState::Succeeded, &run.succeeded[..]),
        ];
        let end = run.count + run.left_out_count;
        let total = |ranges| overlap(ranges, &(0..u64::MAX));
        let rest = if listed.iter().map(|it| total(it.1)).sum::<u64>() >= run.count {
            IndexState::LeftOut
        } else if total(&run.failed) + run.succeeded_count == end {
            IndexState::Succeeded
        } else if run.succeeded_count + run.failed_count + run.left_out_count == 0 {
            IndexState::Pending
        } else {
            IndexState::NotKept
        };
        Self { listed, rest, end }
    }

    /// Whether the state of every index is listed, and none is inferred.
    pub fn is_complete(&self) -> bool {
        self.rest == IndexState::LeftOut
    }

    /// The states in `window` with their counts, the most notable first.
    fn states(&self, window: &Range<u64>) -> Vec<(IndexState, u64)> {
        let mut states =
            self.listed.map(|(state, ranges)| (state, overlap(ranges, window))).to_vec();
        let listed: u64 = states.iter().map(|it| it.1).sum();
        states.push((self.rest, (window.end - window.start).saturating_sub(listed)));
        states.retain(|it| it.1 > 0);
        states
    }

    pub fn state_of(&self, index: u64) -> IndexState {
        self.states(&(index..index + 1))[0].0
    }

    /// `window` must not be empty. `address` gives the link of a cell from its indices.
    pub fn render(&self, window: Range<u64>, address: impl Fn(Range<u64>) -> String) -> Markup {
        let size = block_size(window.end - window.start);
        let starts = window.clone().step_by(size as usize);
        html! {
            .grid.coarse[size > 1].long[window.end > 10_000] {
                @for block in starts.map(|start| start..window.end.min(start + size)) {
                    @let states = self.states(&block);
                    @let (state, how_many) = states[0];
                    @if size == 1 {
                        a class=(state.class()) title=(state.name()) href=(address(block.clone()))
                            aria-label={ (block.start) " " (state.name()) } { (block.start) }
                    } @else {
                        @let all = states.iter().map(|it| format!("{} {}", number(it.1), it.0.name()));
                        a class=(state.class()) title=(all.collect::<Vec<_>>().join(", "))
                            href=(address(block.clone())) {
                            (block.start) "…"
                            small {
                                @if states.len() > 1 { (number(how_many)) " " }
                                (state.name())
                            }
                        }
                    }
                }
            }
            ul.legend.states {
                @for (state, how_many) in self.states(&window) {
                    li { span class=(state.class()) {} b { (number(how_many)) } " " (state.name()) }
                }
                @if size > 1 { li { "Each cell opens " (number(size)) " indices." } }
            }
        }
    }
}

/// The indices in one cell, if this many are shown.
fn block_size(indices: u64) -> u64 {
    let mut size = if indices <= CELLS { 1 } else { SMALLEST_BLOCK };
    while indices.div_ceil(size) > CELLS {
        size *= 10;
    }
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(all: impl IntoIterator<Item = (u64, u64)>) -> Vec<IndexRange> {
        all.into_iter().map(|(first, last)| IndexRange { first, last }).collect()
    }

    #[test]
    fn ten_million_indices_take_a_hundred_cells_and_a_single_failure_shows() {
        let run = JobRun {
            count: 10_000_000,
            succeeded: ranges([(0, 1_234_566), (1_234_568, 4_999_999)]),
            failed: ranges([(1_234_567, 1_234_567)]),
            pending: ranges([(5_000_000, 9_999_999)]),
            ..Default::default()
        };
        let grid = Grid::of(&run);
        let html = grid.render(0..grid.end, |it| format!("{it:?}")).into_string();
        assert_eq!(html.matches("<a ").count(), 100);
        let failed = r#"class="bad" title="1 failed, 99,999 succeeded" href="1200000..1300000""#;
        assert!(html.contains(failed) && html.len() < 20_000, "{html}");
        assert_eq!(grid.state_of(1_234_567), IndexState::Failed);
    }

    #[test]
    fn an_earlier_run_shows_only_what_its_totals_prove() {
        let state = |succeeded_count, failed_count, left_out_count| {
            let failed = ranges([(2, 2)]);
            let totals = JobRun { count: 4, succeeded_count, failed_count, ..Default::default() };
            Grid::of(&JobRun { failed, left_out_count, ..totals }).state_of(0)
        };
        assert_eq!(state(3, 1, 0), IndexState::Succeeded);
        assert_eq!([state(2, 1, 0), state(2, 2, 0), state(3, 1, 1)], [IndexState::NotKept; 3]);
    }
}
