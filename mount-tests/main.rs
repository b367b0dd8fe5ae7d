//! Tests of the `keelfs` program from outside, on real mounts. `make test` installs what they need.

mod prelude;
mod rig;
mod subject;

mod absent_disks;
mod clones;
mod contents;
mod copies;
mod crashes;
mod deletions;
mod drives;
mod events;
mod failing_disks;
mod going_back;
mod growing;
mod idle_faults;
mod installing;
mod interrupting;
mod like_ext4;
mod mount_options;
mod mounting;
mod names;
mod placement;
mod priority;
mod programs;
mod rebalancing;
mod refusals;
mod rescue;
mod rig_faults;
mod rot;
mod shortage;
mod snapshots;
mod space;
mod syncing;
mod watching;
