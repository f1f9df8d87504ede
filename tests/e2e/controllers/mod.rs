//! `shardgate test` and `explore` on real controllers. These tests take the longest, and tests start in the order of their
//! names, so this module's name keeps them from being the last to end.

mod exploring;
mod operator;
mod rehearsals;
mod workloads;
