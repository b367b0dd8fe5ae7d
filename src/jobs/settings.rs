//! `set` and `get`: the pool's settings, and the copies of a file or directory.

use super::mover::allows_levelling;
use super::seating::{groups_in, seat};
use super::{Error, Jobs};
use crate::ids::{Ino, MAX_COPIES};
use crate::plan;
use crate::report::SettingValue;
use crate::settings::{SETTINGS, Setting, Settings};
use crate::units::show_size;
use std::collections::BTreeSet;

const COPIES: &str = "copies";
const CHUNK_SIZE: &str = "chunk_size";
const DEFAULT_COPIES: u8 = 2;

impl Jobs {
    pub(super) async fn root_copies(&self) -> Result<u8, Error> {
        Ok(self.pool.node(Ino::ROOT).await?.read(|inode| inode.copies))
    }

    pub async fn get(&self, ino: Ino, key: Option<&str>) -> Result<Vec<SettingValue>, Error> {
        let (copies, parent) = self.pool.node(ino).await?.read(|inode| (inode.copies, inode.parent));
        let inherited = if ino == Ino::ROOT {
            DEFAULT_COPIES
        } else {
            self.pool.node(parent).await.map_or(copies, |parent| parent.read(|inode| inode.copies))
        };
        let line = |key: &str, value, default, meaning: &str| SettingValue {
            key: key.into(),
            value,
            default,
            meaning: meaning.into(),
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

    /// Changes all of the values, or none.
    pub async fn set(&self, ino: Ino, values: &[(String, String)]) -> Result<Vec<SettingValue>, Error> {
        let _commanding = self.commanding.lock().await;
        let (node, members) = (self.pool.node(ino).await?, &self.pool.members);
        let (old, mut roster) = (members.shared.settings(), (*members.roster()).clone());
        let (mut new, mut copies, mut keys) = (Settings::clone(&old), None, BTreeSet::new());
        for (key, value) in values {
            let key = known_key(key)?;
            keys.insert(key);
            match key {
                COPIES => {
                    let number = value.trim().parse().ok().filter(|copies| (1..=MAX_COPIES).contains(copies));
                    copies = Some(number.ok_or_else(|| Error::Copies(value.clone()))?);
                }
                CHUNK_SIZE => return Err(Error::Fixed(CHUNK_SIZE)),
                _ if ino != Ino::ROOT => return Err(Error::PoolWide(key.into())),
                _ => {
                    let setting = Setting::named(key)?;
                    setting.apply(&mut new, value)?;
                    roster.settings.insert(key.into(), (setting.store)(&new));
                }
            }
        }

        let (mut views, is_rearranged) = (self.pool.views(&roster), new.subcluster_size != old.subcluster_size);
        if is_rearranged {
            plan::arrange(&mut views, new.subcluster_size, copies.map_or(self.root_copies().await, Ok)?)?;
        }
        let groups = views.iter().map(|view| groups_in(&views, view.subcluster)).max().unwrap_or(0);
        if let Some(copies) = copies.filter(|copies| usize::from(*copies) > groups) {
            return Err(Error::TooFewGroups { copies, groups });
        }
        if let Some(copies) = copies {
            self.set_copies(&node, copies).await?;
        }
        let record = members.change(|now| {
            now.settings = roster.settings;
            now.exact_round |= is_rearranged || (allows_levelling(&new) && !allows_levelling(&old));
            if is_rearranged {
                seat(now, &views);
                (now.vacancies, now.dissolving) = Default::default();
            }
        });
        record.await?;
        let mut lines = self.get(ino, None).await?;
        lines.retain(|line| keys.contains(line.key.as_str()));
        Ok(lines)
    }
}

fn known_key(key: &str) -> Result<&'static str, Error> {
    let own = [COPIES, CHUNK_SIZE].into_iter().find(|own| *own == Setting::normal_key(key));
    Ok(own.map_or_else(|| Setting::named(key).map(|setting| setting.key), Ok)?)
}
