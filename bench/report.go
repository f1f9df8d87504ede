// Collects the figures of each round, and prints their medians as Markdown.

package main

import (
	"fmt"
	"log"
	"math"
	"slices"
	"strconv"
	"strings"
)

// A row's target is the upper limit of its ratio. In a row that has no ratio, it is the upper limit of the figure.
type row struct {
	title  string
	target float64
}

const (
	noTarget  = 0  // marks a row that only helps to read the others
	ratioOnly = -1 // marks a row that has a ratio to the best peer, but no limit on it
)

const met, missed = "met", "**missed**"

// A table holds each round's figure, by row and column. A round that has none holds NaN.
type table struct {
	rows    []row
	figures map[row]map[string][]float64
	round   int // the one under way
}

type report struct {
	beside, alone table
	toNginx       map[row]float64 // the rows of latency, with the target of each for the ratio to nginx
	notes         []string        // printed under the tables
}

// compare adds one proxy's figure to the table of all proxies.
func (r *report) compare(row row, proxy string, figure float64) { r.beside.add(row, proxy, figure) }

// latency adds a percentile of one proxy's latency. It is to be level with HAProxy's, and p50 near nginx's too.
func (r *report) latency(title string, percent int, proxy string, micros float64) {
	latency := row{fmt.Sprintf("%s, p%d (µs)", title, percent), 1}
	if r.toNginx == nil {
		r.toNginx = map[row]float64{}
	}
	r.toNginx[latency] = ratioOnly
	if percent == 50 {
		r.toNginx[latency] = 1.05
	}
	r.compare(latency, proxy, micros)
}

// absolute adds a gate's figure whose target is a limit on the figure itself.
func (r *report) absolute(row row, subject string, figure float64) { r.alone.add(row, subject, figure) }

// against adds a gate's figure whose target is a limit on its ratio to a reference: the same gate under an easier load.
func (r *report) against(row row, subject string, figure, reference float64) {
	r.alone.add(row, subject, figure)
	r.alone.add(row, referenceColumn(subject), reference)
}

func referenceColumn(subject string) string { return subject + ", against" }

func (t *table) add(r row, column string, figure float64) {
	log.Printf("  %-18s %8s  %s", column, number(figure), r.title)
	if t.figures == nil {
		t.figures = map[row]map[string][]float64{}
	}
	if t.figures[r] == nil {
		t.rows, t.figures[r] = append(t.rows, r), map[string][]float64{}
	}
	for len(t.figures[r][column]) < t.round {
		t.figures[r][column] = append(t.figures[r][column], math.NaN())
	}
	t.figures[r][column] = append(t.figures[r][column], figure)
}

// median is NaN for what was not measured.
func (t *table) median(r row, column string) float64 { return median(t.figures[r][column]) }

// gateTo is the median of each round's own ratio of the gate to a column, in the rounds that have both. A round's two
// samples are close in time, so a drift in the machine's speed mostly cancels out.
func (t *table) gateTo(r row, column string) float64 {
	var ratios []float64
	ours, theirs := t.figures[r][gate], t.figures[r][column]
	for round := range min(len(ours), len(theirs)) {
		ratios = append(ratios, ours[round]/theirs[round])
	}
	return median(ratios)
}

func (t *table) hasColumn(column string) bool {
	return slices.ContainsFunc(t.rows, func(r row) bool { return t.figures[r][column] != nil })
}

func (r *report) printBeside(proxies []string) {
	t := &r.beside
	columns := slices.DeleteFunc(slices.Clone(proxies), func(name string) bool { return name == baseline })
	if t.hasColumn(noProxy) {
		columns = slices.Concat([]string{noProxy}, columns)
	}
	var lines [][]string
	for _, row := range t.rows {
		cells, best := []string{row.title}, ""
		for _, column := range columns {
			figure := t.median(row, column)
			cells = append(cells, number(figure))
			if isPeer(column) && !math.IsNaN(figure) && (best == "" || figure < t.median(row, best)) {
				best = column
			}
		}
		if row.target == noTarget {
			lines = append(lines, append(cells, "", "", ""))
			continue
		}
		if target, isLatency := r.toNginx[row]; isLatency {
			lines = append(lines, append(cells, t.judgeLatency(row, target)...))
			continue
		}
		toBest := t.gateTo(row, best)
		lines = append(lines, append(cells, ratio(toBest), row.describeTarget(), row.verdict(toBest)))
	}
	head := []string{"Work"}
	for _, column := range columns {
		head = append(head, titles[column])
	}
	t.print(append(head, "To the best peer", "Target", "Result"), lines)
}

// judgeLatency returns the cells of the ratios, the targets and the result. A row is met only if all its targets are.
func (t *table) judgeLatency(r row, toNginx float64) []string {
	var ratios, targets, verdicts []string
	for i, peer := range []string{"haproxy", "nginx"} {
		limit, figure := row{target: []float64{r.target, toNginx}[i]}, t.gateTo(r, peer)
		if !math.IsNaN(figure) {
			ratios = append(ratios, ratio(figure)+" of "+titles[peer])
		}
		if limit.target != ratioOnly {
			targets = append(targets, fmt.Sprintf("%g of %s", limit.target, titles[peer]))
			verdicts = append(verdicts, limit.verdict(figure))
		}
	}
	verdict := met
	if slices.Contains(verdicts, missed) {
		verdict = missed
	} else if slices.Contains(verdicts, "") {
		verdict = ""
	}
	return []string{strings.Join(ratios, ", "), strings.Join(targets, ", "), verdict}
}

func (r *report) printAlone() {
	t := &r.alone
	var lines [][]string
	for _, row := range t.rows {
		figure, reference := t.median(row, gate), t.median(row, referenceColumn(gate))
		judged := figure
		if !math.IsNaN(reference) {
			judged = figure / reference
		}
		lines = append(lines, []string{
			row.title, number(figure), number(reference), ratio(figure / reference), row.describeTarget(), row.verdict(judged),
		})
	}
	t.print([]string{"Work", titles[gate], "Against", "Ratio", "Target", "Result"}, lines)
}

func (r *report) printNotes() {
	for _, note := range r.notes {
		fmt.Println(note)
	}
}

// print takes one line of cells for each of the table's rows. If a baseline was measured, it adds two columns for it.
func (t *table) print(head []string, lines [][]string) {
	if len(lines) == 0 {
		return
	}
	if t.hasColumn(baseline) {
		head = append(head, titles[baseline], "To the baseline")
		for i, row := range t.rows {
			lines[i] = append(lines[i], number(t.median(row, baseline)), ratio(t.gateTo(row, baseline)))
		}
	}
	fmt.Printf("| %s |\n%s|\n", strings.Join(head, " | "), strings.Repeat("|---", len(head)))
	for _, cells := range lines {
		fmt.Printf("| %s |\n", strings.Join(cells, " | "))
	}
	fmt.Println()
}

func (r row) describeTarget() string {
	if r.target == ratioOnly {
		return ""
	}
	return fmt.Sprintf("%g or less", r.target)
}

func (r row) verdict(figure float64) string {
	switch {
	case math.IsNaN(figure) || r.target == ratioOnly:
		return ""
	case figure <= r.target:
		return met
	default:
		return missed
	}
}

// median leaves out NaN.
func median(figures []float64) float64 {
	figures = slices.DeleteFunc(slices.Clone(figures), math.IsNaN)
	if len(figures) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(figures))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// number formats a figure with about three significant digits.
func number(figure float64) string {
	switch {
	case figure >= 100:
		return thousands(int(math.Round(figure)))
	case figure >= 10:
		return fmt.Sprintf("%.1f", figure)
	default:
		return ratio(figure)
	}
}

func ratio(figure float64) string {
	if math.IsNaN(figure) || math.IsInf(figure, 0) {
		return ""
	}
	return fmt.Sprintf("%.2f", figure)
}

func thousands(count int) string {
	if count < 1000 {
		return strconv.Itoa(count)
	}
	return fmt.Sprintf("%s,%03d", thousands(count/1000), count%1000)
}
