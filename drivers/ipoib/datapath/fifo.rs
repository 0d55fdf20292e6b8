// SPDX-License-Identifier: GPL-2.0

//! A queue that allocates only for each entry, so that it is free while empty and can grow in a
//! softirq without a large allocation.

use core::{iter, mem};
use kernel::{alloc::AllocError, prelude::*};

type Stack<T> = Option<KBox<Node<T>>>;

/// An entry, allocated before it is known to be needed.
pub(super) struct Node<T> {
    value: T,
    next: Stack<T>,
}

impl<T> Node<T> {
    /// Gives `value` back if there is no memory.
    pub(super) fn new(value: T) -> Result<KBox<Self>, T> {
        match KBox::new_uninit(GFP_ATOMIC | __GFP_NOWARN) {
            Ok(place) => Ok(place.write(Self { value, next: None })),
            Err(AllocError) => Err(value),
        }
    }
}

fn push<T>(stack: &mut Stack<T>, mut node: KBox<Node<T>>) {
    node.next = stack.take();
    *stack = Some(node);
}

fn pop<T>(stack: &mut Stack<T>) -> Stack<T> {
    let mut node = stack.take()?;
    *stack = node.next.take();
    Some(node)
}

/// Two stacks: entries are turned over from one to the other when the second is empty.
pub(super) struct Fifo<T> {
    newest_first: Stack<T>,
    oldest_first: Stack<T>,
    len: usize,
}

impl<T> Fifo<T> {
    pub(super) const fn new() -> Self {
        Self {
            newest_first: None,
            oldest_first: None,
            len: 0,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Gives `value` back if there is no memory.
    pub(super) fn push(&mut self, value: T) -> Result<(), T> {
        Node::new(value).map(|node| self.push_node(node))
    }

    pub(super) fn push_node(&mut self, node: KBox<Node<T>>) {
        push(&mut self.newest_first, node);
        self.len = self.len.saturating_add(1);
    }

    fn turn_over(&mut self) {
        if self.oldest_first.is_none() {
            while let Some(node) = pop(&mut self.newest_first) {
                push(&mut self.oldest_first, node);
            }
        }
    }

    fn pop_node(&mut self) -> Stack<T> {
        self.turn_over();
        let node = pop(&mut self.oldest_first)?;
        self.len = self.len.saturating_sub(1);
        Some(node)
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        self.pop_node().map(|node| KBox::into_inner(node).value)
    }

    pub(super) fn front(&mut self) -> Option<&T> {
        self.turn_over();
        self.oldest_first.as_ref().map(|node| &node.value)
    }

    /// Puts `later`'s entries behind these. It moves only the entries that are here now, since the
    /// callers put a few back in front of many.
    pub(super) fn append(&mut self, later: Self) {
        let mut earlier = mem::replace(self, later);
        let mut newest_first = None;
        while let Some(node) = earlier.pop_node() {
            push(&mut newest_first, node);
            self.len = self.len.saturating_add(1);
        }
        while let Some(node) = pop(&mut newest_first) {
            push(&mut self.oldest_first, node);
        }
    }

    pub(super) fn take(&mut self) -> Self {
        mem::replace(self, Self::new())
    }

    /// Takes the entries out, oldest first.
    pub(super) fn drain(mut self) -> impl Iterator<Item = T> {
        iter::from_fn(move || self.pop())
    }

    /// Visits the entries in no particular order.
    pub(super) fn for_each(&mut self, mut visit: impl FnMut(&mut T)) {
        for mut cursor in [&mut self.oldest_first, &mut self.newest_first] {
            while let Some(node) = cursor {
                visit(&mut node.value);
                cursor = &mut node.next;
            }
        }
    }
}

impl<T> Drop for Fifo<T> {
    /// The nodes' own drop would recurse as deep as the queue is long.
    fn drop(&mut self) {
        while self.pop_node().is_some() {}
    }
}
