//! Many disturbed moves. `scripts/soak-moves` runs it.

use std::time::Instant;

use futures_util::future::join_all;

use super::disturbed::{Tally, lane};

#[tokio::test]
#[ignore = "takes about half an hour; run scripts/soak-moves"]
async fn moves_that_are_disturbed_at_random_lose_nothing() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let moves = setting("SOAK_MOVES", 500);
    let lanes = setting("SOAK_LANES", 8);
    let seed = setting("SOAK_SEED", fastrand::u64(..1_000_000));
    println!("seed {seed}");
    let tally = Tally::default();
    let began = Instant::now();
    join_all((0..lanes).map(|index| Box::pin(lane(seed + index, index % 2 == 1, moves, &tally)))).await;
    println!("in {:.0?}: {tally}", began.elapsed());
}
