//! Hands the work to the jobs, and takes in the results.

use std::{collections::HashSet, pin::pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{Fuse, LocalBoxFuture},
    stream::FuturesUnordered,
};
use tokio::time::Instant;
use wire::duration;

use super::{
    Exploration, MAX_CAUSES, PlanResult, Tried,
    examiner::{Examiner, First},
    queue::{Queue, Standing, Tier, Work},
    saving::save_workload,
};
use crate::{
    Outcome, Plan, RunContext,
    plan::derive_all,
    player::{Effect, Learnt, Unfit, learn_for_plans},
    report::exploration::story,
    sample::{Made, Survey, Surveyed},
};

/// An exploration ends after this many errors in a row that are not findings, such as a full disk.
const MAX_FAILURES: usize = 3;
/// The most plans whose findings wait to be confirmed, while the jobs go on with others.
const MAX_UNCONFIRMED: usize = 64;
/// The most workloads that are made from samples. Each holds its references' states.
const MAX_WORKLOADS: usize = 200;

pub(super) struct Explorer<'a, 'c> {
    examiner: &'a Examiner<'a, 'c>,
    /// With the user's observer. Unless plans are replayed, the examiner's is `Hushed`.
    context: &'c RunContext,
    jobs: usize,
    began: Instant,
    on_finding: &'a dyn Fn(&Exploration),
    queue: Queue,
    /// What the workloads so far have in `Made::likeness`.
    likenesses: HashSet<(String, bool, Effect)>,
    /// Workloads that begin with the same steps share the plans for those.
    plans: HashSet<Plan>,
    failures_in_a_row: usize,
}

enum Done {
    Surveyed(Surveyed),
    Learnt {
        learnt: Arc<Learnt>,
        standing: Standing,
    },
    /// A run without faults has failed. The text says what it was for.
    Unfit(String, Unfit),
    /// A run of the plan with this index, which began at that time.
    Tried(usize, Instant, anyhow::Result<First>),
}

/// Work under way, and how many jobs it gives back.
type Running<'a> = LocalBoxFuture<'a, (usize, Done)>;

impl<'a, 'c> Explorer<'a, 'c> {
    pub(super) fn new(
        examiner: &'a Examiner<'a, 'c>,
        context: &'c RunContext,
        jobs: usize,
        began: Instant,
        on_finding: &'a dyn Fn(&Exploration),
    ) -> Self {
        let mut explorer = Self {
            examiner,
            context,
            jobs,
            began,
            on_finding,
            queue: Queue::default(),
            likenesses: HashSet::new(),
            plans: HashSet::new(),
            failures_in_a_row: 0,
        };
        if let Some(workload) = context
            .workload
            .clone()
            .filter(|workload| !workload.steps.is_empty() && !examiner.options.only_saves())
        {
            explorer.queue.push(Tier::Required, 0, Work::Learn { workload, standing: Standing::Promising });
        }
        for sample in examiner.options.samples.iter().flat_map(|samples| &samples.all) {
            explorer.queue_survey(Survey::first(sample.clone()));
        }
        explorer
    }

    /// Works until nothing is left to start.
    pub(super) async fn run(&mut self) -> Result<(), Unfit> {
        let Examiner { spares, options, .. } = self.examiner;
        let mut running = FuturesUnordered::<Running<'a>>::new();
        let mut free = self.jobs;
        // While the first runs mostly wait, the other jobs' sandboxes start.
        let needed = if options.replay.is_empty() { self.jobs } else { self.jobs.min(options.replay.len()) };
        let mut warm_up = pin!(spares.prepare(self.context, needed.saturating_sub(2)).fuse());
        // The first work runs alone, so that a setup which is wrong fails once, and in plain sight.
        let mut is_first = true;
        loop {
            while running.len() < if is_first { 1 } else { self.jobs + MAX_UNCONFIRMED }
                && let Some(work) = self.next_work(free)
            {
                let jobs = self.jobs_for(&work);
                free -= jobs;
                running.push(self.start(work, is_first).map(move |done| (jobs, done)).boxed_local());
            }
            let (jobs, done) = tokio::select! {
                biased;
                next = running.next() => match next { Some(next) => next, None => break },
                () = &mut warm_up => continue,
            };
            warm_up.set(Fuse::terminated());
            free += jobs;
            match done {
                Done::Surveyed(surveyed) => self.take_survey(surveyed)?,
                Done::Learnt { learnt, standing } => self.take_references(learnt, standing)?,
                Done::Unfit(_, unfit) if is_first || self.may_have_clashed(&unfit) => return Err(unfit),
                Done::Unfit(_, Unfit::Forbidden(outcome)) => self.note_forbidden(*outcome),
                Done::Unfit(work, Unfit::Exited(error) | Unfit::Error(error)) => {
                    self.note_left_out(format!("{work} is left out: {error}"));
                }
                Done::Tried(index, began, Ok(First::Suspect(suspect))) => {
                    // With one job, only one copy of COMMAND may run, so nothing starts while a finding is confirmed.
                    let jobs = usize::from(self.jobs == 1);
                    free -= jobs;
                    let (examiner, tried) = (self.examiner, self.tried(index));
                    running.push(Box::pin(async move {
                        let result = examiner.confirm(&tried, *suspect).await;
                        (jobs, Done::Tried(index, began, result.map(First::Settled)))
                    }));
                }
                Done::Tried(index, began, Ok(First::Settled(result))) => {
                    self.record(index, Ok(result), began)?
                }
                Done::Tried(index, began, Err(error)) => self.record(index, Err(error), began)?,
            }
            is_first = false;
        }
        self.examiner.state.borrow_mut().found.has_all_plans = self.queue.has_only_plans();
        Ok(())
    }

    /// Whether COMMAND may have ended because a copy of it had its port. That shows in the first references.
    fn may_have_clashed(&self, unfit: &Unfit) -> bool {
        matches!(unfit, Unfit::Exited(_))
            && self.jobs > 1
            && self.examiner.options.jobs.is_none()
            && self.context.operator.is_none()
            && self.examiner.state.borrow().found.references.is_empty()
    }

    /// References are played side by side.
    fn jobs_for(&self, work: &Work) -> usize {
        if matches!(work, Work::Learn { .. }) { self.jobs.min(2) } else { 1 }
    }

    fn next_work(&mut self, free: usize) -> Option<Work> {
        let is_over = self.examiner.deadline.is_some_and(|deadline| deadline <= Instant::now())
            || self.examiner.state.borrow().found.causes.len() >= MAX_CAUSES;
        let is_late = self.began.elapsed() > self.examiner.options.budget / 3;
        let mut queue = std::mem::take(&mut self.queue);
        let work = queue.pop_if(is_late, |tier, work| {
            (tier == Tier::Required || !is_over) && self.jobs_for(work) <= free
        });
        self.queue = queue;
        work
    }

    fn tried(&self, index: usize) -> Tried {
        self.examiner.state.borrow().found.plans[index].clone()
    }

    fn start(&self, work: Work, is_first: bool) -> LocalBoxFuture<'a, Done> {
        let examiner = self.examiner;
        let context = if is_first { self.context } else { examiner.context };
        let status = |doing: String| self.context.observer.status(format!("{}; {doing}", self.progress()));
        match work {
            Work::Survey(survey) => {
                let work = format!("a run that tries changes to {}", survey.sample.object.title());
                status(work.clone());
                let surveyed = async move {
                    let stage = examiner.spares.take(context).await?;
                    let surveyed = Box::pin(survey.run(&stage)).await?;
                    examiner.spares.keep(stage);
                    Ok(surveyed)
                };
                Box::pin(
                    surveyed.map(|surveyed| {
                        surveyed.map_or_else(|unfit| Done::Unfit(work, unfit), Done::Surveyed)
                    }),
                )
            }
            Work::Learn { workload, standing } => Box::pin(async move {
                match learn_for_plans(context, &workload, examiner.spares, examiner.is_parallel).await {
                    Ok(learnt) => Done::Learnt { learnt: learnt.into(), standing },
                    Err(unfit) => Done::Unfit(
                        format!("the workload {}", workload.name.as_deref().unwrap_or_default()),
                        unfit,
                    ),
                }
            }),
            Work::Plan(index) => {
                let tried = self.tried(index);
                status(format!("running {}", tried.plan.name()));
                Box::pin(async move { Done::Tried(index, Instant::now(), examiner.run_first(&tried).await) })
            }
        }
    }

    fn queue_survey(&mut self, survey: Survey) {
        let tier = match survey.is_promising() {
            _ if self.examiner.options.workloads_dir.is_some() => Tier::Required,
            true if survey.is_first() => Tier::Required,
            true => Tier::PromisingSurveys,
            false => Tier::OtherSurveys,
        };
        self.queue.push(tier, 0, Work::Survey(survey));
    }

    fn take_survey(&mut self, Surveyed { made, rest, warnings, forbidden }: Surveyed) -> anyhow::Result<()> {
        rest.into_iter().for_each(|survey| self.queue_survey(survey));
        for made in made {
            let is_promising = made.is_promising();
            let Made { workload, likeness } = made;
            if let Some(folder) = &self.examiner.options.workloads_dir {
                save_workload(&workload, folder, &*self.context.observer)?;
            }
            self.examiner.state.borrow_mut().found.made_workloads += 1;
            if self.examiner.state.borrow().found.made_workloads > MAX_WORKLOADS {
                self.note_left_out(format!("only the first {MAX_WORKLOADS} workloads are explored"));
                continue;
            }
            let standing = match self.likenesses.insert(likeness) {
                true if is_promising => Standing::Promising,
                true => Standing::Other,
                false => Standing::Alike,
            };
            self.queue.push(
                Tier::of_workload(standing),
                0,
                Work::Learn { workload: workload.into(), standing },
            );
        }
        warnings.into_iter().for_each(|warning| self.note_left_out(warning));
        forbidden.into_iter().for_each(|outcome| self.note_forbidden(*outcome));
        Ok(())
    }

    fn note_left_out(&self, warning: String) {
        self.context.observer.say(&warning);
        let found = &mut self.examiner.state.borrow_mut().found;
        found.has_left_out = true;
        found.warn(&[warning]);
    }

    fn note_forbidden(&self, outcome: Outcome) {
        let found = &mut self.examiner.state.borrow_mut().found;
        found.has_left_out = true;
        found.add_forbidden(outcome);
    }

    /// Queues a workload's plans.
    fn take_references(&mut self, learnt: Arc<Learnt>, standing: Standing) -> anyhow::Result<()> {
        let options = self.examiner.options;
        let mut plans =
            Vec::from_iter(options.replay.iter().map(|(plan, _)| (Tier::Required, 0, plan.clone())));
        if plans.is_empty() {
            let (part, parts) = options.part;
            for (place, plan) in derive_all(&learnt, options.seed) {
                if options.kinds.contains(&plan.kind)
                    && plan.digest(1) % parts == part - 1
                    && self.plans.insert(plan.clone())
                {
                    plans.push((Tier::of_plan(plan.kind, place, standing), place.turn, plan));
                }
            }
        }
        let count = |kind| format!("{} {kind}", plans.iter().filter(|(.., plan)| plan.kind == kind).count());
        let counts = Vec::from_iter(options.kinds.iter().copied().map(count)).join(", ");
        let of = learnt.workload.name.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        self.context.observer.say(&format!("plans{of}: {counts}; jobs: {}", self.jobs));
        let found = &mut self.examiner.state.borrow_mut().found;
        for (tier, turn, plan) in plans {
            self.queue.push(tier, turn, Work::Plan(found.plans.len()));
            found.plans.push(Tried {
                plan,
                learnt: learnt.clone(),
                result: PlanResult::NotStarted,
                duration: Duration::ZERO,
            });
        }
        found.add_references(learnt, options)
    }

    fn record(
        &mut self,
        index: usize,
        result: anyhow::Result<PlanResult>,
        began: Instant,
    ) -> anyhow::Result<()> {
        self.failures_in_a_row = if result.is_err() { self.failures_in_a_row + 1 } else { 0 };
        let result = match result {
            Err(error) if self.failures_in_a_row >= MAX_FAILURES => return Err(error),
            result => result.unwrap_or_else(|error| PlanResult::NotRun(format!("{error:#}"))),
        };
        let line = {
            let found = &mut self.examiner.state.borrow_mut().found;
            let verdict = match &result {
                PlanResult::Found(cause) if found.causes[*cause].is_confirmed => {
                    found.causes[*cause].finding.kind.to_string()
                }
                PlanResult::Found(_) => "unsteady".into(),
                PlanResult::NotRun(reason) => format!("not run: {reason}"),
                _ => "passed".into(),
            };
            let tried = &mut found.plans[index];
            tried.result = result;
            tried.duration = began.elapsed();
            format!("{}: {verdict}\n    {}", tried.plan.name(), tried.description())
        };
        self.context.observer.say(&format!("[{}] {line}", self.progress()));
        self.announce(index);
        Ok(())
    }

    /// Tells of a finding at once, if this plan has confirmed one.
    fn announce(&self, index: usize) {
        let found = &mut self.examiner.state.borrow_mut().found;
        found.duration = self.began.elapsed();
        if let Some((position, _)) =
            found.confirmed().find(|(_, cause)| cause.plan == found.plans[index].plan)
        {
            (self.on_finding)(found);
            story(found, position).lines().for_each(|line| self.context.observer.say(line));
        }
    }

    /// Such as `12/80, 1 found, 7m left`.
    fn progress(&self) -> String {
        let found = &self.examiner.state.borrow().found;
        let started = found.plans.iter().filter(|tried| tried.result != PlanResult::NotStarted);
        let times = Vec::from_iter(started.map(|tried| tried.duration));
        let done = times.len();
        let all = found.plans.len();
        let each = match done {
            0 => found.references.first().map_or(Duration::ZERO, |learnt| learnt.outcome.duration),
            _ => times.iter().sum::<Duration>().div_f64(done as f64),
        };
        let needed = each.mul_f64((all - done).div_ceil(self.jobs) as f64);
        let left = match self.examiner.deadline.map(|deadline| deadline - Instant::now()) {
            Some(budget) if budget < needed || all == 0 || !self.queue.has_only_plans() => budget.as_secs(),
            _ => needed.as_secs(),
        };
        let left = Duration::from_secs(if left > 90 { left.next_multiple_of(60) } else { left });
        format!("{done}/{all}, {} found, {} left", found.confirmed().count(), duration::format(left))
    }
}
