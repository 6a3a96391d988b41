//! Finds the wants that compete with one that may be ahead only by the progress floor.

use super::{Line, in_lanes};
use crate::accounts::Accounts;
use crate::allocator::rank::{Lanes, Rank};
use crate::allocator::sieve::Sieve;
use crate::table::{AccountKey, WantKey};

pub(crate) struct Rival {
    pub want: WantKey,
    /// Where their paths part: its own side's dominant rank, and the other side with its.
    pub rank: Rank,
    pub overtaker: AccountKey,
    pub overtaker_rank: Rank,
}

impl Line {
    /// Whether a rival that passes the sieve is harmed. At each level and in each lane it looks at
    /// the first `most`. The line must be settled.
    pub fn any_rival(
        &self,
        want: WantKey,
        (sieve, most): (&Sieve, usize),
        accounts: &Accounts,
        is_harmed: impl Fn(Rival) -> bool,
    ) -> bool {
        self.overtakers(want, accounts).any(|(overtaker, overtaker_rank)| {
            let mut lanes =
                accounts[overtaker].parent.into_iter().flat_map(|it| &self.nodes[it].children);
            lanes.any(|(lane, sorted)| {
                let mut left = most;
                let all = sorted.by_dominant_share.passing(sieve);
                all.filter(|it| it.2 != overtaker).take(most).any(|(rank, _, side)| {
                    let test = |want| is_harmed(Rival { want, rank, overtaker, overtaker_rank });
                    self.any_beneath(side, 1 << lane, sieve, &mut left, &test)
                })
            })
        })
    }

    /// Whether the floor may be what puts the want ahead of another. The line must be settled.
    pub fn may_overtake(&self, want: WantKey, accounts: &Accounts) -> bool {
        self.overtakers(want, accounts).next().is_some()
    }

    /// The accounts above the want whose dominant rank, which comes with each, is above that in its lane.
    fn overtakers(
        &self,
        want: WantKey,
        accounts: &Accounts,
    ) -> impl Iterator<Item = (AccountKey, Rank)> {
        self.tickets[want].into_iter().flat_map(move |ticket| {
            accounts.chain(ticket.member).filter_map(move |account| {
                let own = self.nodes[account].filings.iter().find(|it| it.lane == ticket.lane)?;
                (own.lane_rank < own.dominant_rank).then_some((account, own.dominant_rank))
            })
        })
    }

    fn any_beneath(
        &self,
        at: AccountKey,
        lanes: Lanes,
        sieve: &Sieve,
        left: &mut usize,
        test: &impl Fn(WantKey) -> bool,
    ) -> bool {
        let node = &self.nodes[at];
        let wants = in_lanes(&node.wants, lanes).flat_map(|(_, it)| it.passing(sieve));
        for (_, _, want) in wants.take(*left) {
            *left -= 1;
            if test(want) {
                return true;
            }
        }
        let sorted = in_lanes(&node.children, lanes).map(|(_, it)| &it.by_dominant_share);
        let children = sorted.flat_map(|it| it.passing(sieve)).map(|(_, _, child)| child);
        let mut children = node.unranked.into_iter().chain(children).take(*left);
        children.any(|child| self.any_beneath(child, lanes, sieve, left, test))
    }
}
