//! Follows the pipes between programs, whoever laid them. It sees a download reach a shell where no text shows it.

use rustc_hash::FxHashMap;

/// The graph starts afresh when it has this many pipes. The programs of one pipeline start close together.
const MAX_PIPES: usize = 4096;

struct Pipe<S> {
    /// The program that writes here, if its output must not be run.
    source: Option<S>,
    /// A program reads its code from here.
    is_run: bool,
    before: Vec<u64>,
    after: Vec<u64>,
}

/// The two ends of a program that starts. A pipe is known by its inode.
pub struct Ends<S> {
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub runs_input: bool,
    pub source: Option<S>,
}

pub struct Pipes<S>(FxHashMap<u64, Pipe<S>>);

impl<S> Default for Pipes<S> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<S: Clone> Pipes<S> {
    /// Adds a program, unless it would complete a way from a source to code: then it returns that source.
    /// Whichever program of a pipeline starts last is the one refused, so nothing gets through.
    pub fn join(&mut self, ends: Ends<S>) -> Result<(), S> {
        let upstream = self.search(ends.input, |pipe| &pipe.before, |pipe| pipe.source.clone());
        let is_run = self.search(ends.output, |pipe| &pipe.after, |pipe| pipe.is_run.then_some(())).is_some();
        if let Some(source) = upstream.filter(|_| ends.runs_input || is_run).or(ends.source.clone().filter(|_| is_run))
        {
            return Err(source);
        }
        if self.0.len() >= MAX_PIPES {
            self.0.clear();
        }
        if let Some(input) = ends.input.filter(|_| ends.runs_input) {
            self.pipe(input).is_run = true;
        }
        if let Some(output) = ends.output.filter(|_| ends.source.is_some()) {
            self.pipe(output).source = ends.source;
        }
        if let (Some(input), Some(output)) = (ends.input, ends.output)
            && !self.pipe(output).before.contains(&input)
        {
            self.pipe(output).before.push(input);
            self.pipe(input).after.push(output);
        }
        Ok(())
    }

    fn pipe(&mut self, inode: u64) -> &mut Pipe<S> {
        self.0.entry(inode).or_insert_with(|| Pipe {
            source: None,
            is_run: false,
            before: Vec::new(),
            after: Vec::new(),
        })
    }

    fn search<T>(
        &self,
        start: Option<u64>,
        next: impl Fn(&Pipe<S>) -> &Vec<u64>,
        find: impl Fn(&Pipe<S>) -> Option<T>,
    ) -> Option<T> {
        let (mut pending, mut seen): (Vec<u64>, rustc_hash::FxHashSet<u64>) =
            (start.into_iter().collect(), Default::default());
        while let Some(inode) = pending.pop() {
            if let Some(pipe) = self.0.get(&inode).filter(|_| seen.insert(inode)) {
                if let Some(found) = find(pipe) {
                    return Some(found);
                }
                pending.extend(next(pipe));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_any_order_exactly_the_last_program_to_start_is_refused() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let (length, ends_in_shell) = (random.u64(2..7), random.bool());
            let mut order: Vec<u64> = (0..length).collect();
            random.shuffle(&mut order);
            let mut pipes = Pipes::default();
            for (started, &at) in order.iter().enumerate() {
                let runs_input = ends_in_shell && at + 1 == length;
                let ends =
                    Ends { input: Some(at), output: Some(at + 1), runs_input, source: (at == 0).then_some("curl") };
                assert_eq!(pipes.join(ends).is_err(), ends_in_shell && started + 1 == order.len(), "{order:?}");
            }
        }
    }
}
