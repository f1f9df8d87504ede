//! The pieces that the page's sections are made of.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use api::{HistoryItem, listed};
use maud::{Markup, html};

use super::Address;

/// The most rows of a list that is shown in full.
const MAX_ROWS: usize = 5000;

/// A list that shows its first `short` rows, and a link to all of them.
#[derive(Clone, Copy)]
pub(super) struct List<'a> {
    pub(super) name: &'static str,
    pub(super) short: usize,
    pub(super) address: &'a Address,
}

impl List<'_> {
    pub(super) fn shown(self) -> usize {
        if self.address.all == self.name { MAX_ROWS } else { self.short }
    }

    /// An id for the row with this key. By it a refresh finds the row again, and keeps the focus that is in it.
    pub(super) fn row_id(self, key: impl Hash) -> String {
        format!("{}-{:x}", self.name, BuildHasherDefault::<DefaultHasher>::default().hash_one(key))
    }

    /// What stands under a list of `count` rows.
    pub(super) fn footer(self, count: usize) -> Markup {
        let is_long = self.address.all == self.name;
        let other = Address { all: if is_long { "" } else { self.name }.into(), ..self.address.clone() };
        html! {
            @if count > self.short {
                p #{ (self.name) "-footer" } .muted {
                    (count.min(self.shown())) " of " (count) " shown. " (link(&other, if is_long { "Show fewer" } else { "Show all" }))
                }
            }
        }
    }

    /// Each row comes with its key. `data-column` labels a cell on a narrow screen, where rows become cards.
    pub(super) fn table<const N: usize>(
        self,
        columns: [&str; N],
        rows: impl ExactSizeIterator<Item = (impl Hash, [Markup; N])>,
    ) -> Markup {
        let count = rows.len();
        html! {
            @if count == 0 {
                p .muted { "None." }
            } @else {
                table {
                    thead { tr { @for column in columns { th { (column) } } } }
                    tbody {
                        @for (key, row) in rows.take(self.shown()) {
                            tr #(self.row_id(key)) { @for (column, cell) in columns.iter().zip(row) { td data-column=(column) { div { (cell) } } } }
                        }
                    }
                }
            }
            (self.footer(count))
        }
    }

    pub(super) fn migrations(self, items: &[HistoryItem]) -> Markup {
        let rows = items.iter().map(|item| {
            let mut cells = item.cells().map(text);
            cells[0] = link(&Address::of_cluster(&item.cluster), &item.cluster);
            cells[2] = outcome(item);
            cells[8] = link(&Address::of_migration(&item.cluster, &item.id), &item.id);
            (&item.id, cells)
        });
        self.table(HistoryItem::COLUMNS, rows)
    }
}

pub(super) fn text(value: impl ToString) -> Markup {
    html! { (value.to_string()) }
}

pub(super) fn link(address: &Address, label: impl ToString) -> Markup {
    html! { a href=(address.href()) { (label.to_string()) } }
}

/// A few of the items, with all of them on hovering.
pub(super) fn some_of(items: &[impl ToString]) -> Markup {
    let all = Vec::from_iter(items.iter().take(50).map(ToString::to_string));
    html! { span title=(all.join("\n")) { (listed(items)) } }
}

/// A phase or a cluster's state, in its colour.
pub(super) fn badge(state: impl ToString) -> Markup {
    let state = state.to_string();
    html! { span class={ "badge " (state.to_lowercase()) } { (state) } }
}

pub(super) fn outcome(item: &HistoryItem) -> Markup {
    if item.is_end_unknown { text("unknown") } else { badge(item.phase) }
}

pub(super) fn facts<'a>(all: impl IntoIterator<Item = (&'a str, Markup)>) -> Markup {
    html! { dl .facts { @for (name, value) in all { div { dt { (name) } dd { (value) } } } } }
}

/// A message, with what stands between backticks set as code.
pub(super) fn prose(message: &str) -> Markup {
    let is_paired = message.matches('`').count().is_multiple_of(2);
    html! {
        @if is_paired {
            @for (index, part) in message.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } }
        } @else {
            (message)
        }
    }
}

pub(super) fn warnings<'a>(all: impl IntoIterator<Item = &'a String>) -> Markup {
    html! { @for warning in all { p .warning { (prose(warning)) } } }
}
