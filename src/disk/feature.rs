//! Additions to the format. A pool names one in its roster before it first uses it, and a program refuses a pool that
//! names one it does not know.

use strum::{EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Feature {
    /// Files may share chunks.
    Clones,
    /// A damaged store of the metadata may keep its latest changes in a second table.
    DivertedChanges,
    /// Rows have epochs, and their old versions may be kept.
    Snapshots,
}

impl Feature {
    /// As the roster stores it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub(super) fn is_known(name: &str) -> bool {
        name.parse::<Feature>().is_ok()
    }
}
