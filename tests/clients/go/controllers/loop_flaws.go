package controllers

// These controllers differ only in which of the loop's flaws they switch on.

func noPause(e env) error {
	l := newLoop(e)
	l.skipsPause = e.flawed
	return l.run()
}

func leak(e env) error {
	l := newLoop(e)
	l.leaksWatch = e.flawed
	return l.run()
}

// naiveLoop alone has two flaws, which multiply: each turn of the hot loop leaks a watch.
func naiveLoop(e env) error {
	l := newLoop(e)
	l.skipsPause, l.leaksWatch = e.flawed, e.flawed
	return l.run()
}

func fatalGone(e env) error {
	l := newLoop(e)
	l.exitsOnGone = e.flawed
	return l.run()
}

func relistDies(e env) error {
	l := newLoop(e)
	l.quitsOnFailedRelist = e.flawed
	return l.run()
}
