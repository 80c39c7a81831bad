package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// costModel ranks a job's tilings by an estimate of their nanoseconds, less what all of them share. Its constants are
// fitted to make the right choice among timings of the candidates, on shapes of all kinds, on an H100.
type costModel struct {
	m, n, matrices, steps, multiprocessors int64

	lineA, lineB float64 // what a line of each operand costs to load
	bytes        float64 // that cross the memory bus
	activation   float64 // what it adds to the epilogue, for each sum
	transposed   bool
}

func (j job) costModel(gpu *driver.Properties) costModel {
	a := j.a
	if j.patches != nil {
		a = j.patches.Images
	}
	return costModel{
		m: j.m(), n: j.n(), matrices: batch(j.out).Count(), steps: j.steps(), multiprocessors: gpu.SMs,
		lineA: straddling(j.a), lineB: straddling(j.b), bytes: float64(a.Bytes()) + float64(j.b.Bytes()) + float64(j.out.Bytes()),
		activation: 0.104 * flag(j.activation != "" && j.activation != "relu"), transposed: columnStride(j.out) != j.size(),
	}
}

// reached is how many of 132 multiprocessors clusters of each size can use, since one lies within a group of them.
var reached = [ops.MaxCluster + 1]int64{1: 132, 2: 132, 3: 117, 4: 120, 6: 102, 8: 120}

func (p *costModel) cost(c candidate) float64 {
	down, across := ops.CeilDiv(p.m, c.m), ops.CeilDiv(p.n, c.n)
	clusters := p.matrices * ops.CeilDiv(down, c.clusterM) * ops.CeilDiv(across, c.clusterN)
	waves := float64(ops.CeilDiv(clusters, max(p.multiprocessors*reached[c.cluster()]/132/c.cluster(), 1)))
	busy, steps := float64(clusters)*float64(c.cluster())/waves, waves*float64(ops.CeilDiv(p.steps, c.split))
	m, n, shares := float64(c.m), float64(c.n), flag(c.cluster() > c.split)

	// A step is one stage's products. L2 serves blocks that share a panel as one, and partly so blocks that need the same
	// panel and run side by side, as they do after a launch that waits.
	a, b := p.lineA*float64(p.m)/float64(down), p.lineB*float64(p.n)/float64(across)
	l2 := 0.00846 * busy * (a*scaled(c.clusterN > 1, 0.0588) + b*scaled(c.clusterM > 1, 0.216)*scaled(!c.early && c.cluster() == 1, 0.478))
	intake := 0.544 * (a*scaled(c.clusterN > 1, 0.857) + b*scaled(c.clusterM > 1, 0.857))
	tensorCores, sharedMemory := 0.532*m*n/32, 0.498*(2*m+n*(1+m/64))
	step := ops.Slowest(tensorCores, sharedMemory, l2, intake, 119, 845/float64(c.stages-1), p.bytes/3420/steps)

	// An epilogue is hidden if the groups take turns, except for the last.
	slow, transposed := p.activation+0.052*flag(c.exit == byRows), 0.0328*flag(p.transposed)
	epilogues := m * n * ((waves-1)*(0.00935+slow+transposed)*flag(!c.turns) + 0.039 + slow/2 + transposed)
	pressed := flag(c.turns && waves > 2) // the ring then has no pause in which to catch up
	step *= 1 + pressed*(0.0287*flag(c.cluster() == 1)+0.03*flag(slow > 0 && c.n%chunk != 0)) + 0.0612*shares

	return steps*step + epilogues + flag(c.split > 1)*waves*(986+0.179*m*n) + 861*shares + 1060*flag(!c.early)
}

// straddling returns what an operand's lines cost to load if they do not start on L2's lines, or even its sectors.
func straddling(v ops.View) float64 {
	bytes := pitch(v) | panelLine
	return 1 + 1.81*(1-float64(bytes&-bytes)/panelLine) + 0.591*flag(bytes%32 != 0)
}

func flag(b bool) float64 { return float64(ops.Bit(b)) }

// scaled returns a factor if it applies, and otherwise 1.
func scaled(applies bool, factor float64) float64 { return 1 + flag(applies)*(factor-1) }
