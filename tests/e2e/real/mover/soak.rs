//! Many moves, with the mover and the gate killed at random. `scripts/soak-moves` runs it.

use std::time::{Duration, Instant};

use super::{Mover, Pair, Writers, report};
use crate::support::gate::Gate;

#[tokio::test]
#[ignore = "takes about half an hour; run scripts/soak-moves"]
async fn moves_that_are_killed_at_random_lose_nothing() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (moves, seed) = (setting("SOAK_MOVES", 200), setting("SOAK_SEED", fastrand::u64(..)));
    println!("seed {seed}");
    let Pair { a, b, mut gate, alice, .. } = Pair::start().await;
    let (mut random, writers) = (fastrand::Rng::with_seed(seed), Writers::default());
    let (mut movers_killed, mut gates_killed, mut while_closed, began) = (0, 0, 0, Instant::now());
    for (to, server) in [("b", &b), ("a", &a)].into_iter().cycle().take(moves as usize) {
        let one_move = async {
            let mut mover = Mover::start(&gate, &format!("--to {to} --overwrite"));
            // The close is short, so it gets a share of the kills of its own.
            let (step, most_ms) = *random
                .choice(&[("raising", 400), ("copying", 1000), ("closing", 80), ("closing", 80)])
                .unwrap();
            // After a kill of the gate, the earlier mover's destination may need no raise.
            while ![step, "closing"].iter().any(|step| mover.0.output().contains(step)) {
                assert!(mover.0.child.try_wait().unwrap().is_none(), "{}", mover.0.output());
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            tokio::time::sleep(Duration::from_millis(random.u64(..most_ms))).await;
            if random.bool() {
                mover.0.child.kill().await.unwrap();
                movers_killed += 1;
            } else {
                gate.kill().await;
                let dir = std::mem::replace(&mut gate.dir, tempfile::TempDir::new().unwrap());
                gate = Gate::serve(dir, "--config gate.json".into()).await;
                while_closed += gate.logged("cluster is still closed").len();
                gates_killed += 1;
                mover.end().await;
                report(Mover::run(&gate, &format!("--to {to} --overwrite")).await);
                return;
            }
            let phase = gate.admin.get("/v1/migrations/team").await.json()["phase"].take();
            while_closed += usize::from(phase == "Draining" || phase == "Migrating");
            report(Mover::run(&gate, &format!("--to {to} --overwrite")).await);
        };
        writers.around(&alice, (2, Duration::from_millis(200)), one_move).await;
        let record = gate.admin.get("/v1/migrations/team").await.ok();
        assert_eq!((&record["phase"], &record["route"]), (&"Completed".into(), &to.into()));
        writers.assert_none_lost(&server.root).await;
        // The API servers compact only every five minutes.
        server.etcd.compact().await;
    }
    println!(
        "{moves} moves in {:.0?}: {movers_killed} movers and {gates_killed} gates killed, {while_closed} of them while the \
         cluster was closed; {} writes acknowledged and none lost; {} failed",
        began.elapsed(),
        writers.assert_none_lost(&alice).await,
        writers.failures.borrow().len(),
    );
}
