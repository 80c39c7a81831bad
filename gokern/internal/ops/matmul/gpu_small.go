package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// This file plans kernels/matmul/small.cuh.

const smallThreads = 256

// patches is how its threads share a job.
type patches struct {
	m, n            int64 // of a thread's patch
	down, across    int64 // in a matrix
	slices          int64 // the threads of a patch
	perBlock, count int64
}

// smallVector returns the elements that it loads at once.
func (j job) smallVector() int64 { return min(ops.Alignment/j.size(), 4) }

func (j job) patches() patches {
	side := func(length, most int64) int64 { return []int64{1, most}[ops.Bit(length > 1)] }
	p := patches{m: side(j.m(), 4), n: side(j.n(), j.smallVector())}
	p.down, p.across = ops.CeilDiv(j.m(), p.m), ops.CeilDiv(j.n(), p.n)
	perMatrix := p.down * p.across

	// A matrix of few patches needs neighbours along k for its loads to coalesce. Otherwise slices only add threads.
	terms := int64(8) << (2 * ops.Bit(perMatrix >= 8))
	p.slices = ops.PowerOfTwo(max(min(j.k()/terms, smallThreads/perMatrix), 1)+1) / 2
	p.perBlock, p.count = smallThreads, batch(j.out).Count()*perMatrix
	if p.slices > 1 {
		p.perBlock = smallThreads / p.slices / perMatrix * perMatrix
	}
	return p
}

// hasNVectors reports whether b can be loaded, and the result stored, a patch's row at a time.
func (j job) hasNVectors() bool {
	return j.n() > 1 && ops.InVectors(transpose(j.b), j.smallVector()) && j.hasVectorEpilogue(j.smallVector())
}

// suitsSmall reports whether any tile would be mostly empty, in a call that is large enough for that to matter.
func (j job) suitsSmall(gpu *driver.Properties) bool {
	few, many, k, p := min(j.m(), j.n()), max(j.m(), j.n()), j.k(), j.patches()
	tensorCores := j.refusal(gpu, wgmma) == "" && !j.tf32x3
	inPlace := tensorCores && j.aligned() && !j.mustTranspose()
	long := j.b
	if j.m() > j.n() {
		long = j.a
	}
	switch {
	case p.count > ops.MaxCoordinate, inPlace && k >= 256 && few+many >= 16:
		return false
	case many <= 16 || (many <= 32 && (few <= maxFewRows || (j.size() == 2 && !j.aligned()))):
		return batch(j.out).Count() >= 64 || k >= 4096
	case few <= maxFewRows:
		return p.count >= 64*gpu.SMs && (k <= 16 || (k <= 256 && packedMajor(long) == mnMajor && !inPlace && p.count >= 256*gpu.SMs))
	}
	// An outer product, or nearly. Two bytes at a time, threads would store more slowly than Hopper's TMA.
	return k <= 4<<ops.Bit(j.size() == 4) && (!tensorCores || j.size() > 2 || j.hasNVectors())
}

func (j job) planSmall(b *ops.Builder) {
	p, vector, nVector := j.patches(), j.smallVector(), j.hasNVectors()
	alongK := func(v ops.View) bool {
		return j.k() > 0 && j.k()%vector == 0 && j.lastK%vector == 0 && ops.InVectors(v, vector)
	}
	ofA, ofB, step := alongK(j.a), alongK(j.b) && !nVector, int64(1)
	if ofA || ofB {
		step = vector
	}
	kernel := j.kernel(small, "MatmulSmall", []int64{1, vector}[ops.Bit(nVector)], ops.Config{
		"ThreadM": p.m, "ThreadN": p.n, "Step": step, "KVectorA": ofA, "KVectorB": ofB, "NVector": nVector, "Sliced": p.slices > 1,
		"PromotionInterval": b.PromotionInterval(ops.CeilDiv(j.k(), p.slices), step, j.cudaCoreChain(32)),
	})
	b.Launch(kernel, ops.Grid(p.count, p.perBlock, smallThreads), new(ops.Params).Struct("job", j.params()).
		Divisor("across", p.across).Divisor("down", p.down).Divisor("patches", p.down*p.across).Divisor("slices", p.slices).
		Int("per_block", p.perBlock).Int("count", p.count).Struct("last", j.lastSplit()))
}
