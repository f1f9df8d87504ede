//! The faults that a scenario has added to the gates, and which of them have acted.

use std::sync::Arc;

use anyhow::Context;
use gate::layers::fault::{Fault, Spec};
use wire::FaultName;

use super::Run;
use crate::timeline::BandKind;

pub(super) struct ArmedFaults<'a> {
    run: &'a Run<'a>,
    all: Vec<Armed>,
}

/// The fault of one step, on each gate that it is for.
pub(super) struct Armed {
    step: usize,
    pub(super) name: FaultName,
    pub(super) spec: Spec,
    copies: Vec<Arc<Fault>>,
    band: usize,
    is_cleared: bool,
}

impl Armed {
    pub(super) fn injected(&self) -> u64 {
        self.copies.iter().map(|fault| fault.counts().1).sum()
    }
}

impl<'a> ArmedFaults<'a> {
    pub(super) fn new(run: &'a Run<'a>) -> Self {
        Self { run, all: Vec::new() }
    }

    /// Adds a fault. If `match.clusters` names only the run's clusters, their gates get it. Otherwise the names are kcp
    /// workspaces, which the first gate matches.
    pub(super) fn arm(&mut self, step: usize, name: &FaultName, spec: &Spec) -> anyhow::Result<()> {
        self.clear(std::slice::from_ref(name));
        let known = self.run.stage.context.cluster_names();
        let mut local = spec.clone();
        let given = &mut local.matcher.get_or_insert_default().clusters;
        let picked = given.take_if(|names| names.iter().all(|name| known.contains(&name.as_str())));
        let is_for = |index: usize| match &picked {
            Some(names) => names.iter().any(|name| name.as_str() == known[index]),
            None => index == 0 || spec.matcher.as_ref().is_none_or(|matcher| matcher.clusters.is_none()),
        };
        let gates = self.run.gates.iter().enumerate().filter(|(index, _)| is_for(*index));
        let copies = gates.map(|(_, gate)| {
            let faults = gate.faults.as_ref().context("the gate has no faults")?;
            Ok(faults.add(name.clone(), local.clone(), &gate.coordinator.snapshot())?)
        });
        let copies = copies.collect::<anyhow::Result<Vec<_>>>().with_context(|| format!("fault {name}"))?;
        let action = copies[0].spec.describe().0;
        let matcher = spec.describe().1;
        let band = self.run.journal.begin(
            BandKind::Fault,
            name.to_string(),
            format!("{name}: {action} on {matcher}"),
        );
        self.all.push(Armed {
            step,
            name: name.clone(),
            spec: spec.clone(),
            copies,
            band,
            is_cleared: false,
        });
        Ok(())
    }

    /// Ends the named faults, or every fault if `names` is empty.
    pub(super) fn clear(&mut self, names: &[FaultName]) {
        let is_named = |name: &FaultName| names.is_empty() || names.contains(name);
        for faults in self.run.gates.iter().filter_map(|gate| gate.faults.as_ref()) {
            faults.remove(|fault| is_named(&fault.name));
        }
        for armed in self.all.iter_mut().filter(|armed| is_named(&armed.name)) {
            armed.is_cleared = true;
            let detail = format!("; injected {} times", armed.injected());
            self.run.journal.end_within(armed.band, armed.spec.lifetime(), &detail);
        }
    }

    /// The latest fault of this name, or without a name all that are in force.
    pub(super) fn select(&self, name: Option<&FaultName>) -> Vec<&Armed> {
        match name {
            Some(name) => Vec::from_iter(self.all.iter().rfind(|armed| armed.name == *name)),
            None => self.all.iter().filter(|armed| !armed.is_cleared).collect(),
        }
    }

    pub(super) fn has_fired(&self, step: usize) -> bool {
        self.all.iter().any(|armed| armed.step == step && armed.injected() > 0)
    }
}

pub(super) fn never_fired<'a>(faults: impl Iterator<Item = (&'a FaultName, &'a Spec)>) -> String {
    let each: Vec<_> =
        faults.map(|(name, spec)| format!("fault {name} never fired (on {})", spec.describe().1)).collect();
    let fix = "so that was not tested. The client must make such a request while the fault lasts, and faults end with the last step";
    if each.is_empty() { "no fault is in force".into() } else { format!("{}, {fix}", each.join(" and ")) }
}
