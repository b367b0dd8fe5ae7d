//! What an open pool keeps in memory of its metadata.

use super::lost::Lost;
use super::overlay::Overlay;
use super::records::Counters;
use super::replica::Replica;
use crate::disk::Fault;
use crate::plan::{Class, Tally};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What one batch at a time may change.
#[derive(Default)]
pub(super) struct Live {
    pub overlay: Overlay,
    /// The number of the last frame that was cut.
    pub frame: u64,
    pub counters: Counters,
    pub timeline: Arc<super::Timeline>,
    pub census: BTreeMap<Class, Tally>,
    pub replicas: Arc<[Arc<Replica>]>,
    /// No replica could take a commit. Nothing more is accepted, since nothing more could be kept.
    pub broken: Option<Fault>,
    /// The last commit, or the last checkpoint, lacked room and is waiting for it.
    pub logs_are_full: bool,
    pub stores_are_full: bool,
    pub lost: Lost,
}
