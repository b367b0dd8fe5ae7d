//! `set` and `get`: the pool's settings, and the copies of a file or directory.

mod cost;

use super::forecast::{forecast, seconds_to_copy};
use super::grouping::{assign_subclusters, groups_in};
use super::lookup::root_copies;
use super::{Error, drives};
use crate::disk::Roster;
use crate::ids::{Ino, MAX_COPIES};
use crate::io;
use crate::jobs::planning::{allows_levelling, make_plan};
use crate::jobs::{CommandLock, Recopy};
use crate::plan::{self, DiskView, LayoutError, Round};
use crate::pool::Pool;
use crate::report::{Cost, SettingValue};
use crate::settings::{SETTINGS, Setting, Settings};
use crate::snapshots::{self, Schedule};
use crate::units::{count, show_size};
use cost::Estimate;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const COPIES: &str = "copies";
const CHUNK_SIZE: &str = "chunk_size";
const DEFAULT_COPIES: u8 = 2;
const SUBCLUSTER_SIZE: &str = "subcluster_size";
const SCHEDULE: &str = "snapshot.";
/// How long `set` counts files for. Only a dry run waits for them all.
const COUNTING_TIMEOUT: Duration = Duration::from_secs(3);

/// New values that have passed every check.
struct Proposal {
    /// As `get` would show them.
    shown: BTreeMap<&'static str, String>,
    copies: Option<u8>,
    /// With the new settings, and the disks in their new subclusters.
    roster: Roster,
    /// The disks, if the subclusters change.
    rearranged: Option<Vec<DiskView>>,
    starts_levelling: bool,
}

pub struct Configuration {
    pool: Arc<Pool>,
    commanding: Arc<CommandLock>,
    recopy: Arc<Recopy>,
}

impl Configuration {
    pub(super) fn new(pool: Arc<Pool>, commanding: Arc<CommandLock>, recopy: Arc<Recopy>) -> Configuration {
        Configuration { pool, commanding, recopy }
    }

    pub async fn get(&self, ino: Ino, key: Option<&str>) -> Result<Vec<SettingValue>, Error> {
        let (copies, parent) = self.pool.files.nodes.get(ino).await?.read(|inode| (inode.copies, inode.parent));
        let inherited = if ino == Ino::ROOT {
            DEFAULT_COPIES
        } else {
            self.pool.files.nodes.get(parent).await.map_or(copies, |parent| parent.read(|inode| inode.copies))
        };
        let line = |key: &str, value, default, meaning: &str| SettingValue {
            key: key.into(),
            value,
            default,
            meaning: meaning.into(),
            cost: None,
        };
        let mut lines = vec![line(
            COPIES,
            copies.to_string(),
            inherited.to_string(),
            "Copies of each chunk, here and in everything below that has no number of its own",
        )];
        if ino == Ino::ROOT || key.is_some() {
            let [size, default] =
                [self.pool.geometry, Default::default()].map(|geometry| show_size(geometry.chunk_size()));
            lines.push(line(CHUNK_SIZE, size, default, "Size of the pieces that files are striped in; fixed"));
            let (now, defaults) = (self.pool.members.shared.settings(), Settings::default());
            lines.extend(
                SETTINGS
                    .iter()
                    .map(|setting| line(setting.key, (setting.show)(&now), (setting.show)(&defaults), setting.meaning)),
            );
        }
        if let Some(key) = key {
            let key = known_key(key)?;
            lines.retain(|line| line.key == key);
        }
        Ok(lines)
    }

    async fn propose(&self, ino: Ino, values: &[(String, String)]) -> Result<Proposal, Error> {
        if ino == Ino::SNAPSHOTS || ino.snapshot().is_some() {
            return Err(Error::InSnapshot);
        }
        let members = &self.pool.members;
        let (old, mut roster) = (members.shared.settings(), (*members.roster()).clone());
        let (mut new, mut copies, mut shown) = (Settings::clone(&old), None, BTreeMap::new());
        for (key, value) in values {
            match known_key(key)? {
                COPIES => {
                    let number = value.trim().parse().ok().filter(|copies| (1..=MAX_COPIES).contains(copies));
                    shown
                        .insert(COPIES, copies.insert(number.ok_or_else(|| Error::Copies(value.clone()))?).to_string());
                }
                CHUNK_SIZE => return Err(Error::Fixed(CHUNK_SIZE)),
                key if ino != Ino::ROOT => return Err(Error::PoolWide(key.into())),
                key => {
                    let setting = Setting::named(key)?;
                    setting.apply(&mut new, value)?;
                    roster.settings.insert(key.into(), (setting.store)(&new));
                    shown.insert(key, (setting.show)(&new));
                }
            }
        }

        let (mut views, is_rearranged) =
            (self.pool.store.space.views(&roster), new.subcluster_size != old.subcluster_size);
        if is_rearranged {
            plan::arrange(&mut views, new.subcluster_size, copies.map_or(root_copies(&self.pool).await, Ok)?)
                .map_err(|error| drives::explain(members, &roster, error))?;
            replace_subclusters(&mut roster, &views);
        }
        let groups = views.iter().map(|view| groups_in(&views, view.subcluster)).max().unwrap_or(0);
        if let Some(copies) = copies.filter(|copies| usize::from(*copies) > groups) {
            return Err(drives::explain(members, &roster, LayoutError::TooFewGroups { copies, groups }));
        }
        let starts_levelling = is_rearranged || (allows_levelling(&new) && !allows_levelling(&old));
        Ok(Proposal { shown, copies, roster, rearranged: is_rearranged.then_some(views), starts_levelling })
    }

    /// The new values with their costs. Files are counted for at most `timeout`.
    async fn price(
        &self,
        ino: Ino,
        proposal: &Proposal,
        timeout: Option<Duration>,
    ) -> Result<Vec<SettingValue>, Error> {
        let mut lines = self.get(ino, None).await?;
        lines.retain(|line| proposal.shown.contains_key(line.key.as_str()));
        for line in &mut lines {
            line.value.clone_from(&proposal.shown[line.key.as_str()]);
            line.cost = match (line.key.as_str(), proposal.copies) {
                (COPIES, Some(copies)) => Some(self.cost_of_copies(ino, copies, timeout).await?),
                (SUBCLUSTER_SIZE, _) if proposal.rearranged.is_some() => {
                    Some(self.cost_of_layout(&proposal.roster).await)
                }
                _ => None,
            };
        }
        if let Some(line) = lines.iter_mut().rfind(|line| line.key.starts_with(SCHEDULE)) {
            line.cost = self.cost_of_schedule(&proposal.roster);
        }
        Ok(lines)
    }

    fn cost_of_schedule(&self, roster: &Roster) -> Option<Cost> {
        let expired = snapshots::expired(&self.pool, &Schedule::of(&Settings::with(&roster.settings))).len() as u64;
        let note = format!("This deletes {}, which the new schedule does not keep.", count(expired, "snapshot"));
        (expired > 0).then(|| Cost { notes: vec![note], ..Cost::default() })
    }

    async fn cost_of_copies(&self, ino: Ino, copies: u8, timeout: Option<Duration>) -> Result<Cost, Error> {
        let mut estimate = Estimate::new(self.pool.files.nodes.get(ino).await?.read(|inode| inode.copies), copies);
        match timeout {
            Some(timeout) => drop(io::within(timeout, estimate.walk(&self.pool, ino)).await),
            None => estimate.walk(&self.pool, ino).await?,
        }
        let mut views = self.pool.store.space.views(&self.pool.members.roster());
        views.retain(|view| view.standing.is_writable());
        let cost = estimate.conclude(views.iter().map(|view| view.room).sum());
        Ok(Cost { estimated_seconds: seconds_to_copy(&self.pool.members, cost.bytes_to_copy, &views), ..cost })
    }

    async fn cost_of_layout(&self, roster: &Roster) -> Cost {
        let (inventory, plan) = make_plan(&self.pool, self.pool.store.space.inventory(roster), Round::Exact).await;
        let change = forecast(&self.pool.members, roster, &inventory, &plan, Vec::new());
        let (bytes_to_copy, estimated_seconds) = (change.bytes_to_move, change.estimated_seconds);
        Cost { bytes_to_copy, estimated_seconds, notes: change.notes, ..Cost::default() }
    }

    /// Says what `set` would do.
    pub async fn try_set(&self, ino: Ino, values: &[(String, String)]) -> Result<Vec<SettingValue>, Error> {
        self.price(ino, &self.propose(ino, values).await?, None).await
    }

    /// Changes all of the values, or none.
    pub async fn set(&self, ino: Ino, values: &[(String, String)]) -> Result<Vec<SettingValue>, Error> {
        let _commanding = self.commanding.lock().await;
        let (node, proposal) = (self.pool.files.nodes.get(ino).await?, self.propose(ino, values).await?);
        let lines = self.price(ino, &proposal, Some(COUNTING_TIMEOUT)).await?;
        if let Some(copies) = proposal.copies {
            self.recopy.set_copies(&node, copies).await?;
        }
        let record = self.pool.members.change(|now| {
            now.settings = proposal.roster.settings;
            now.exact_round |= proposal.starts_levelling;
            proposal.rearranged.inspect(|views| replace_subclusters(now, views));
        });
        record.await?;
        Ok(lines)
    }
}

fn replace_subclusters(roster: &mut Roster, views: &[DiskView]) {
    assign_subclusters(roster, views);
    (roster.vacancies, roster.dissolving) = Default::default();
}

fn known_key(key: &str) -> Result<&'static str, Error> {
    let own = [COPIES, CHUNK_SIZE].into_iter().find(|own| *own == Setting::normal_key(key));
    Ok(own.map_or_else(|| Setting::named(key).map(|setting| setting.key), Ok)?)
}
