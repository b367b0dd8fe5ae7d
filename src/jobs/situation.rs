//! The facts that a plan depends on, in a form that is cheap to compare.

use crate::plan::Standing;
use crate::pool::Pool;

/// When it changes, the plan may too, and work that was stuck gets another try.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Situation {
    epoch: u64,
    /// Deleting a damaged file may free work that was stuck on it.
    damage_cleared: u64,
    standings: Vec<Standing>,
}

impl Situation {
    pub fn of(pool: &Pool) -> Situation {
        let roster = pool.members.roster();
        Situation {
            epoch: roster.epoch,
            damage_cleared: pool.files.damage.cleared(),
            standings: roster.members.iter().map(|member| pool.store.space.standing(member)).collect(),
        }
    }

    /// In the roster's order.
    pub fn standings(&self) -> &[Standing] {
        &self.standings
    }
}
