package attention

import (
	"math/bits"

	"gokern/gokern/internal/cpu/vec"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/samples"
	"gokern/gokern/internal/tensor"
)

// This file is the CPU's side of kernels/attention/dropout.cuh, which says which probabilities are kept.

// dropoutParams follow the settings, in the operations that have a gradient.
var dropoutParams = []ops.Param{
	{Name: "dropout", Role: ops.Scalar, Optional: true, Default: "None"},
	{Name: "seed", Types: tensor.Types{tensor.Int64}, Optional: true, Default: "None"},
}

func sampleDropout(drops bool) []ops.Arg {
	if !drops {
		return make([]ops.Arg, len(dropoutParams))
	}
	return []ops.Arg{ops.Constant(0.1), samples.Array(tensor.Int64, 1)}
}

// withDropout takes the settings and then dropoutParams.
func (c call) withDropout(args []ops.Arg) call {
	c.dropout, c.seed = args[len(settings)], args[len(settings)+1]
	return c.withSettings(args)
}

func (c call) checkDropout() error {
	if c.dropout.IsNumber() != c.seed.Present() {
		return fault.New(fault.Value, "only one of dropout and seed is given, but each needs the other")
	}
	return nil
}

func (j *job) drops() bool { return j.dropout.IsNumber() }

// gain returns the factor of the probabilities that are kept.
func (p *pass) gain() float64 {
	if !p.drops() {
		return 1
	}
	if rest := 1 - p.memory.Float(p.dropout); rest > 0 {
		return 1 / rest
	}
	return 0
}

func philox(c [4]uint32, seed uint64) [4]uint32 {
	for round := range uint32(7) {
		aHigh, aLow := bits.Mul32(c[0], 0xd2511f53)
		bHigh, bLow := bits.Mul32(c[2], 0xcd9e8d57)
		c = [4]uint32{bHigh ^ c[1] ^ (uint32(seed) + round*0x9e3779b9), bLow, aHigh ^ c[3] ^ (uint32(seed>>32) + round*0xbb67ae85), aLow}
	}
	return c
}

// drop sets to zero those numbers of a row, for the keys from start on, that dropout does not keep.
func drop[T vec.Float](b *block, row, start int64, numbers []T) {
	if !b.drops() {
		return
	}
	origin, _ := b.seenBy(&b.sequence, 0)
	seed, limit := uint64(b.integer(&b.seed, 0)), uint32(float32(b.memory.Float(b.dropout))*(1<<24))
	batch, head, query := b.locate(row)
	first := start - origin
	for group := first / 16 * 4; group < ops.CeilDiv(first+int64(len(numbers)), 16)*4; group++ {
		c := philox([4]uint32{uint32(group), uint32(query/16*4 + query%8/2), uint32(head), uint32(batch)}, seed)
		word, threshold := c[query%2+query&8/4], (limit+(c[0]^c[1]^c[2]^c[3])>>16)>>16
		for i := range int64(4) {
			if at := group/4*16 + group%4*2 + i/2*8 + i%2 - first; at >= 0 && at < int64(len(numbers)) && word>>(8*i)&255 < threshold {
				numbers[at] = 0
			}
		}
	}
}
