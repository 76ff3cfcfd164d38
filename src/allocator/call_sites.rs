//! Counts the live buffers by call site and label.

use std::borrow::Cow;
use std::panic::Location;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::report::{Holding, Stats};

pub(crate) type CallSite = &'static Location<'static>;

/// Identifies a group of buffers with the same call site and label.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct CallSiteId(u32);

struct CallSiteStats {
    site: CallSite,
    label: Option<Cow<'static, str>>,
    /// The group of the same site without a label.
    unlabelled: CallSiteId,
    buffer_count: usize,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct CallSites {
    groups: Slab<CallSiteStats>,
    /// Keyed by the address of the `Location`. These groups are kept when they become empty.
    by_site: FxHashMap<usize, CallSiteId>,
    last_site: Option<(usize, CallSiteId)>,
    by_label: FxHashMap<(CallSiteId, Cow<'static, str>), CallSiteId>,
    buffer_count: usize,
    bytes: usize,
    /// The peak since the last reset, and the peak before it.
    peak_bytes: usize,
    earlier_peak_bytes: usize,
}

impl CallSites {
    #[inline]
    pub(super) fn get_id(&mut self, site: CallSite) -> CallSiteId {
        let address = std::ptr::from_ref(site) as usize;
        match self.last_site {
            Some((last_site, id)) if last_site == address => id,
            _ => self.find_or_add_group(address, site),
        }
    }

    #[inline]
    pub(super) fn add(&mut self, id: CallSiteId, bytes: usize) {
        let group = self.get_group_mut(id);
        group.buffer_count += 1;
        group.bytes += bytes;
        self.buffer_count += 1;
        self.bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: CallSiteId, bytes: usize) {
        self.buffer_count -= 1;
        self.bytes -= bytes;
        let group = self.get_group_mut(id);
        group.buffer_count -= 1;
        group.bytes -= bytes;
        if group.label.is_some() && group.buffer_count == 0 {
            self.remove_label(id);
        }
    }

    pub(super) fn resize(&mut self, id: CallSiteId, old_bytes: usize, new_bytes: usize) {
        let group = self.get_group_mut(id);
        group.bytes = group.bytes - old_bytes + new_bytes;
        self.bytes = self.bytes - old_bytes + new_bytes;
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }

    /// Moves a buffer of `bytes` to the group of its site with `label`, and returns that group's
    /// ID.
    pub(super) fn set_label(
        &mut self,
        id: CallSiteId,
        bytes: usize,
        label: Cow<'static, str>,
    ) -> CallSiteId {
        let &CallSiteStats {
            site, unlabelled, ..
        } = self.get_group(id);
        self.remove(id, bytes);
        let key = (unlabelled, label);
        let labelled = self.by_label.get(&key).copied().unwrap_or_else(|| {
            let labelled = self.add_group(site, Some(key.clone()));
            self.by_label.insert(key, labelled);
            labelled
        });
        self.add(labelled, bytes);
        labelled
    }

    #[inline]
    pub(super) fn get_unlabelled(&self, id: CallSiteId) -> CallSiteId {
        self.get_group(id).unlabelled
    }

    pub(super) fn would_set_peak(&self, bytes: usize) -> bool {
        bytes > self.get_peak_bytes() - self.bytes
    }

    /// Returns the peak across all resets, so that `reset_peak` affects no policy.
    #[inline]
    pub(super) fn get_peak_bytes(&self) -> usize {
        self.peak_bytes.max(self.earlier_peak_bytes)
    }

    pub(super) fn reset_peak(&mut self) {
        (self.earlier_peak_bytes, self.peak_bytes) = (self.get_peak_bytes(), self.bytes);
    }

    pub(super) fn write_stats(&self, stats: &mut Stats) {
        (stats.live, stats.peak) = (self.bytes, self.peak_bytes);
        stats.live_buffers = self.buffer_count;
    }

    pub(super) fn get_holding(&self, id: CallSiteId) -> Holding {
        self.get_group(id).get_holding()
    }

    /// Returns the `max_count` largest groups, largest first.
    pub(super) fn list_holdings(&self, max_count: usize) -> Vec<Holding> {
        // One call site can have several addresses, such as one for each instance of a generic
        // function.
        let mut merged = FxHashMap::<_, (&CallSiteStats, usize, usize)>::default();
        for (_, group) in self
            .groups
            .iter()
            .filter(|(_, group)| group.buffer_count > 0)
        {
            let entry = merged.entry((group.site, &group.label));
            let (_, buffer_count, bytes) = entry.or_insert((group, 0, 0));
            *buffer_count += group.buffer_count;
            *bytes += group.bytes;
        }
        let mut groups: Vec<_> = merged.into_values().collect();
        groups.sort_unstable_by_key(|&(group, _, bytes)| {
            (usize::MAX - bytes, group.site, &group.label)
        });
        let get_holding = |(group, buffer_count, bytes): (&CallSiteStats, _, _)| Holding {
            buffers: buffer_count,
            bytes,
            ..group.get_holding()
        };
        groups
            .into_iter()
            .take(max_count)
            .map(get_holding)
            .collect()
    }

    fn find_or_add_group(&mut self, address: usize, site: CallSite) -> CallSiteId {
        let id = self.by_site.get(&address).copied().unwrap_or_else(|| {
            let id = self.add_group(site, None);
            self.by_site.insert(address, id);
            id
        });
        self.last_site = Some((address, id));
        id
    }

    fn add_group(
        &mut self,
        site: CallSite,
        label: Option<(CallSiteId, Cow<'static, str>)>,
    ) -> CallSiteId {
        let id = CallSiteId(self.groups.vacant_key() as u32);
        let (unlabelled, label) = label.unzip();
        self.groups.insert(CallSiteStats {
            site,
            label,
            unlabelled: unlabelled.unwrap_or(id),
            buffer_count: 0,
            bytes: 0,
        });
        id
    }

    #[cold]
    fn remove_label(&mut self, id: CallSiteId) {
        let group = self.groups.remove(id.0 as usize);
        self.by_label
            .remove(&(group.unlabelled, group.label.unwrap_or_default()));
    }

    #[inline]
    fn get_group(&self, id: CallSiteId) -> &CallSiteStats {
        &self.groups[id.0 as usize]
    }

    #[inline]
    fn get_group_mut(&mut self, id: CallSiteId) -> &mut CallSiteStats {
        &mut self.groups[id.0 as usize]
    }
}

impl CallSiteStats {
    fn get_holding(&self) -> Holding {
        Holding {
            label: self.label.as_deref().map(str::to_owned),
            site: self.site.to_string(),
            buffers: self.buffer_count,
            bytes: self.bytes,
        }
    }
}
