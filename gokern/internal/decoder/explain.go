package decoder

import (
	"maps"
	"slices"
	"strings"

	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/program"
)

// This file plans steps that have no memory, and are never run.

func (e *Engine) imagine(s setup, rows, batch, length int64) *program.Program {
	const apart = 1 << 48 // addresses that no array has, so that nothing seems to overlap
	class := e.classOf(rows, batch, length)
	s.largest.sequences, s.pages = class.sequences, batch*ops.CeilDiv(length, pageSize)
	s.cache, s.workspace, s.pinned, s.scores = apart, 2*apart, 3*apart, 4*apart
	return e.build(s, class)
}

// Explain returns the calls of a decoding step of the job.
func (e *Engine) Explain(batch, length int64) ([]*program.Call, error) {
	p := e.imagine(e.job.setup, batch, batch, length)
	return p.Calls, p.Err
}

// check refuses, before a job starts, a model that the operations would, and a knob that no size of step has.
func (e *Engine) check(s setup) error {
	first, unused := e.imagine(s, 2, 1, 2), maps.Clone(e.knobs)
	if first.Err != nil {
		return first.Err
	}
	for rows := int64(1); len(unused) > 0; rows *= 2 {
		batch, chunk := e.limits(order{})
		if rows > chunk {
			return fault.New(fault.Value, "variant sets %s, but no plan of the decoder's has such a knob",
				strings.Join(slices.Sorted(maps.Keys(unused)), ", "))
		}
		for _, sequences := range []int64{min(rows, batch), 1} {
			for _, length := range []int64{rows, 1 << 15} {
				unused.RemoveThoseOf(e.imagine(s, rows, sequences, length))
			}
		}
	}
	return nil
}
