//! When each of a demand's waiting tasks was declared.

use std::collections::VecDeque;

use allot_model::Time;

/// With this many batches, neighbouring ones are merged under the earlier time.
const BATCHES: usize = 4096;

/// Batches of tasks, the oldest first. No batch is empty.
#[derive(Default)]
pub(crate) struct Arrivals(VecDeque<(Time, u64)>);

impl Arrivals {
    pub fn add(&mut self, now: Time, count: u64) {
        if self.0.len() == BATCHES {
            let pairs = self.0.make_contiguous().chunks(2);
            self.0 = pairs.map(|pair| (pair[0].0, pair.iter().map(|it| it.1).sum())).collect();
        }
        match self.0.back_mut() {
            Some((at, batch)) if *at == now => *batch += count,
            _ => self.0.push_back((now, count)),
        }
    }

    pub fn oldest(&self) -> Option<Time> {
        self.0.front().map(|&(at, _)| at)
    }

    pub fn take_oldest(&mut self) -> Option<Time> {
        let (at, count) = self.0.pop_front()?;
        if count > 1 {
            self.0.push_front((at, count - 1));
        }
        Some(at)
    }

    pub fn drop_newest(&mut self, mut count: u64) {
        while count != 0
            && let Some((at, batch)) = self.0.pop_back()
        {
            if batch > count {
                self.0.push_back((at, batch - count));
            }
            count = count.saturating_sub(batch);
        }
    }
}
