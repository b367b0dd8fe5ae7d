//! Running the planner as the pool's settings allow, for the mover and for forecasts alike.

use crate::plan::{self, Inventory, Plan, Round, Urgency};
use crate::pool::Pool;
use crate::settings::{Mode, Settings};

pub fn allows_levelling(settings: &Settings) -> bool {
    settings.mode != Mode::Off && (settings.mode != Mode::Slow || settings.utilization > 0)
}

/// Leaves out levelling where the settings forbid it. Returns the inventory that the plan refers to.
pub async fn make_plan(pool: &Pool, mut inventory: Inventory, round: Round) -> (Inventory, Plan) {
    let levels = allows_levelling(&pool.members.shared.settings());
    let plan = move || {
        let round = if levels { round } else { Round::None };
        let mut plan = plan::plan(&inventory, round);
        if plan::withhold_working_room(&mut inventory, &plan) {
            plan = plan::plan(&inventory, round);
        }
        plan.transfers.retain(|transfer| levels || transfer.urgency != Urgency::Rebalance);
        (inventory, plan)
    };
    pool.workers.compute(plan).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_and_a_utilization_of_zero_stop_levelling() {
        let with = |mode, utilization| allows_levelling(&Settings { mode, utilization, ..Settings::default() });
        assert_eq!(
            [with(Mode::Off, 20), with(Mode::Slow, 0), with(Mode::Slow, 20), with(Mode::Auto, 0)],
            [false, false, true, true]
        );
    }
}
