//! A search's steps through Python's objects.

use rustc_hash::FxHashSet;

use super::{Doubt, Kind, NodeId, Search};
use crate::cpython::objects::{Items, Link, Object, Shape};

/// Containers up to these lengths have their items told apart.
const SHORT_SEQUENCE: u64 = 64;
const SMALL_DICT: u64 = 256;
/// A leaf this large is a node, so that the variable that has it can be named.
const LARGE_LEAF: u64 = 64 << 10;
/// Items are read in order of address, so many at a time.
const BATCH: u64 = 1 << 20;

impl Search<'_> {
    /// Takes in what a word refers to. `weight` is the objects that it would stand for, were it not shared.
    pub(in crate::holder) fn refer(&mut self, parent: NodeId, link: Link, address: u64, weight: f32) {
        if address == 0 || self.tree.is_claimed(address) || !self.admits(parent, link) {
            return;
        }
        match self.lens.objects.as_ref().and_then(|objects| objects.get(address)) {
            Some(object) => self.enter_object(parent, link, &object, weight),
            // Only an extension's fields can be anything else.
            None if !matches!(link, Link::Hidden | Link::Member(_))
                || self.tree[parent].kind != Kind::Object => {}
            None => match self.lens.natives.class(address).filter(|_| self.lens.image.is_pointer(address)) {
                Some(class) => self.enter_native(parent, link, address, class),
                None => self.doubt(Doubt { parent, link, address, hops: 1, size: 0 }),
            },
        }
    }

    pub(super) fn enter_object(&mut self, parent: NodeId, link: Link, object: &Object, weight: f32) {
        let Some(objects) = &self.lens.objects else { return };
        let (extent, weight) = (objects.extent(object), (weight / object.references as f32).max(1.0));
        let (bytes, is_leaf, is_beneath) = (
            (extent.end - extent.start).next_multiple_of(16),
            object.kind.is_leaf(),
            self.tree[parent].depth as usize >= self.guide.len(),
        );
        self.tree.claim(object.address);
        if is_beneath && !self.guide.is_empty() {
            *self.census.entry(object.kind.address).or_default() += weight;
        }
        if is_leaf && is_beneath && bytes < LARGE_LEAF && !self.is_wanted(&extent) {
            self.tree.nodes[parent as usize].bytes += bytes as f32 * weight;
            return;
        }
        let id = self.tree.add(
            Some(parent),
            link,
            object.address,
            if is_leaf { Kind::Leaf } else { Kind::Object },
            weight,
        );
        self.tree.nodes[id as usize].class = object.kind.address;
        self.tree.charge(id, bytes);
        self.touch(id, &extent, bytes);
        match object.kind.shape {
            _ if is_leaf => {}
            // A running sum is another tensor in a moment.
            Shape::Tensor => self.sure.push_front(id),
            _ => self.sure.push_back(id),
        }
    }

    pub(super) fn expand_python(&mut self, id: NodeId) {
        let (Some(objects), node) = (&self.lens.objects, self.tree[id]) else { return };
        let mut contents = std::mem::take(&mut self.contents);
        let mut items = Items::default();
        match node.kind {
            Kind::Frame => objects.locals(node.address, &mut contents),
            Kind::Object => {
                items =
                    objects.get(node.address).map(|it| objects.read(&it, &mut contents)).unwrap_or_default()
            }
            _ => {}
        }
        contents.frame.take().into_iter().for_each(|frame| objects.locals(frame, &mut contents));
        // The view that came this way has said how much of it is in use.
        let used = if node.link == Link::Base { 0 } else { u64::MAX };
        contents.buffers.drain(..).for_each(|buffer| self.own(id, &buffer, used));
        if let Some((start, bytes)) = contents.view.take() {
            self.touch(id, &(start..start.saturating_add(bytes)), bytes);
        }
        contents.links.drain(..).for_each(|(link, address)| self.refer(id, link, address, node.weight));
        self.contents = contents;
        if node.depth as usize == self.guide.len() {
            self.items = self.items.into_iter().chain(items.length).reduce(u64::saturating_add);
        }
        if items.slots <= self.sample {
            return self.refer_to_items(id, &items, 0..items.slots, node.weight);
        }
        self.sampled.push((id, 0));
        // One from each stretch, at no regular place, since items may come in a regular order.
        let (slots, sample) = (items.slots, self.sample);
        let place = |index: u64| {
            let (start, end) = (index * slots / sample, (index + 1) * slots / sample);
            start + (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24) % (end - start)
        };
        let places = (0..sample).map(place);
        self.refer_to_items(id, &items, places, node.weight * items.slots as f32 / self.sample as f32);
    }

    fn refer_to_items(&mut self, id: NodeId, items: &Items, places: impl Iterator<Item = u64>, weight: f32) {
        let (image, mut addresses) = (self.lens.image, Vec::new());
        if self.tree[id].depth as usize >= self.guide.len() && !self.is_deep {
            return;
        }
        for place in places {
            let (key, value) = items.at(image, place);
            let link = match key {
                0 if items.is_sequence && items.slots <= SHORT_SEQUENCE => Link::Index(place),
                1.. if items.slots <= SMALL_DICT => Link::Key(key),
                _ => {
                    addresses.extend([key, value].into_iter().filter(|&address| address != 0));
                    continue;
                }
            };
            self.refer(id, link, value, weight);
            self.refer(id, Link::Item, key, weight);
        }
        addresses.sort_unstable();
        for address in addresses {
            if !self.goes_on() {
                break;
            }
            self.refer(id, Link::Item, address, weight);
        }
    }

    /// Reads a batch, the newest first, of a container that was only sampled: one beneath which something was hit, or
    /// else `any`. False if there is none.
    pub(in crate::holder) fn read_more(&mut self, any: bool) -> bool {
        self.is_spent |= self.ration.is_spent();
        let Some(objects) = self.lens.objects.as_ref().filter(|_| !self.is_spent && !self.sampled.is_empty())
        else {
            return false;
        };
        let above: FxHashSet<_> = self.hits.iter().flat_map(|hit| self.tree.trail(hit.node)).collect();
        let Some(place) = self.sampled.iter().position(|(id, _)| above.contains(id)).or(any.then_some(0))
        else {
            return false;
        };
        let (id, done) = self.sampled.remove(place);
        // It is read anew for each batch, since a list moves as it grows.
        self.lens.image.refresh();
        let items = objects
            .get(self.tree[id].address)
            .map(|it| objects.read(&it, &mut Default::default()))
            .unwrap_or_default();
        let end = items.slots.saturating_sub(done);
        self.sampled.extend((end > BATCH).then_some((id, done + BATCH)));
        self.refer_to_items(id, &items, end.saturating_sub(BATCH)..end, 1.0);
        self.follow_graphs();
        true
    }
}
