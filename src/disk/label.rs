//! A disk's label: who it is, and the roster. It is kept twice and rewritten in place, one after the other, so that it
//! survives a power cut, a bad sector and a full disk.

use super::{FOLDER, Feature, Roster, ballast, clock};
use crate::io::{Access, Volume};
use crate::text::Text;
use crate::units::{KIB, MIB};
use crc_fast::crc32_iscsi;
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice};
use uuid::Uuid;

/// The version of the label that is written. Every earlier one is read.
const FORMAT: u32 = 2;
pub(super) const FILES: [&str; 2] = ["label.0", "label.1"];
const LARGEST: u64 = 16 * MIB;
/// Labels are padded to a multiple of this, so that a change seldom needs new space.
const PADDING: usize = 8 * KIB as usize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub disk: Uuid,
    pub roster: Roster,
}

#[derive(Debug, thiserror::Error)]
pub enum LabelError {
    #[error("it needs {0}, which this keelfs does not know; upgrade keelfs")]
    Newer(Text),
    #[error("its label is damaged")]
    Damaged,
    #[error("{0}")]
    Unreadable(#[from] io::Error),
}

fn holds_no_data(name: &str) -> bool {
    FILES.contains(&name) || name == ballast::FILE || name == clock::FILE
}

/// Reads the features alone, since an unknown one may have changed the shape of the rest.
fn require_known_features(body: &[u8]) -> Result<(), LabelError> {
    let label: serde_json::Value = serde_json::from_slice(body).map_err(|_| LabelError::Damaged)?;
    let mut features = label["roster"]["features"].as_array().into_iter().flatten();
    match features.find(|feature| !feature.as_str().is_some_and(Feature::is_known)) {
        Some(unknown) => Err(LabelError::Newer(format!("the feature {unknown}").into())),
        None => Ok(()),
    }
}

impl Label {
    pub fn encode(&self) -> Vec<u8> {
        let body = serde_json::to_string(self).expect("a label always encodes");
        let mut bytes =
            format!("keelfs format {FORMAT} crc32c {:08x}\n{body}\n", crc32_iscsi(body.as_bytes())).into_bytes();
        bytes.resize(bytes.len().next_multiple_of(PADDING), b' ');
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Label, LabelError> {
        let mut lines = bytes.split(|byte| *byte == b'\n');
        let (title, body) = (String::from_utf8_lossy(lines.next().unwrap_or(&[])), lines.next().unwrap_or(&[]));
        let ["keelfs", "format", format, ref rest @ ..] = title.splitn(5, ' ').collect::<Vec<_>>()[..] else {
            return Err(LabelError::Damaged);
        };
        match (format.parse(), rest) {
            (Ok(1..=FORMAT), ["crc32c", sum]) if u32::from_str_radix(sum, 16) == Ok(crc32_iscsi(body)) => {
                require_known_features(body)?;
                serde_json::from_slice(body).map_err(|_| LabelError::Damaged)
            }
            (Ok(format), _) if format > FORMAT => Err(LabelError::Newer(format!("format {format}").into())),
            _ => Err(LabelError::Damaged),
        }
    }

    fn read_one(volume: &dyn Volume, name: &str) -> Result<Label, LabelError> {
        let file = volume.open(name, Access::default())?;
        let mut bytes = vec![0; file.size()?.min(LARGEST) as usize];
        file.read(&mut bytes, 0)?;
        Label::decode(&bytes)
    }

    /// The later of the twins. A disk is in a newer format only once neither can be read, since a version is one bit
    /// away from another.
    pub fn read(volume: &dyn Volume) -> Result<Label, LabelError> {
        match FILES.map(|name| Label::read_one(volume, name)) {
            [Err(newer @ LabelError::Newer(_)), Err(_)] | [Err(_), Err(newer @ LabelError::Newer(_))] => Err(newer),
            [Ok(first), Ok(second)] => Ok(std::cmp::max_by_key(first, second, |label| label.roster.recency())),
            [first, second] => second.or(first),
        }
    }

    /// A folder that somebody has deleted is made again, since a disk that misses a label counts as damaged.
    pub fn write(&self, volume: &dyn Volume) -> io::Result<()> {
        match self.write_twins(volume) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                volume.revive(FOLDER).and_then(|()| self.write_twins(volume))
            }
            written => written,
        }
    }

    fn write_twins(&self, volume: &dyn Volume) -> io::Result<()> {
        let bytes = self.encode();
        let mut twins = Vec::new();
        for name in FILES {
            let file = volume.open(name, Access { write: true, create: true, direct: false })?;
            // After a failed sync, the cache shows a label that the disk does not have.
            file.uncache();
            twins.push((Label::read_one(volume, name).ok().map(|old| old.roster.recency()), file));
        }
        twins.sort_by_key(|(recency, _)| *recency);
        // The better twin is the fallback while the other is rewritten. A killed daemon may have left it unsynced.
        twins[1].1.sync()?;
        for (_, file) in twins {
            file.write(&mut [IoSlice::new(&bytes)], 0)?;
            file.sync()?;
        }
        volume.sync_dir(".")
    }

    /// Removes the ballast and the clock too.
    pub fn remove(volume: &dyn Volume) -> io::Result<()> {
        volume.list(".")?.iter().filter(|name| holds_no_data(name)).try_for_each(|name| volume.remove(name))
    }

    /// Whether a folder holds no more than [`Label::remove`] removes.
    pub fn is_alone(volume: &dyn Volume) -> io::Result<bool> {
        Ok(volume.list(".")?.iter().all(|name| holds_no_data(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_with_an_unknown_feature_is_refused_by_its_name() {
        let mut label = Label { disk: Uuid::max(), roster: Roster::default() };
        label.roster.features.insert(Feature::Clones.name().into());
        assert_eq!(Label::decode(&label.encode()).unwrap(), label);
        label.roster.features.insert("teleport".into());
        let refusal = Label::decode(&label.encode()).unwrap_err().to_string();
        assert!(refusal.contains(r#"the feature "teleport""#) && refusal.contains("upgrade"), "{refusal}");
    }
}
