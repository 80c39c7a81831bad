package run

import (
	"cmp"
	"time"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/cublas"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/plan"
)

// Run carries out the plan of a call that has its outputs. Work on GPU arrays is queued; work on host
// arrays is complete on return. Launches are written in l, and `left` says that the caller has to run the last.
func (c *Call) Run(p *Prepared, scratch ops.Pointer, l *driver.Launch) (left bool, err error) {
	if len(p.Steps) == 0 {
		return false, nil
	}
	if len(c.Out) > 1 || c.Op.Mutated() != 0 {
		if err := c.checkWritten(); err != nil {
			return false, err
		}
	}
	c.memory.Buffers = append(c.memory.Buffers, scratch)
	if c.OnHost {
		return false, c.runOnHost(p)
	}
	functions, err := c.load(p)
	if err != nil {
		return false, err
	}
	err = c.Device.Between(c.Stream, c.streams, func(context driver.Context) (err error) {
		for i := 0; err == nil && i < len(p.Steps); i++ {
			launch := p.Steps[i].Launch
			if f := p.Steps[i].FFT; f != nil {
				err = c.transform(f, p, scratch)
				continue
			}
			if launch == nil {
				err = c.multiply(p.Steps[i].Gemm)
				continue
			}
			size := len(launch.Params.Fill(l.Params(), c.memory))
			if c.GPU.Simulated {
				err = c.simulate(p, launch, functions[i], l.Params()[:size], scratch)
				continue
			}
			l.Set(context, functions[i], &launch.Geometry, c.Stream, 0, uint16(size))
			if left = i == len(p.Steps)-1 && len(c.streams) == 0; !left {
				err = l.Run()
			}
		}
		return err
	})
	return left, err
}

func (c *Call) multiply(g *ops.Gemm) error {
	library, err := cublas.Get(c.Device)
	if err != nil {
		return err
	}
	return library.Run(g, c.memory, c.Stream)
}

// load returns all the plan's kernels, so that no step runs unless every one can.
func (c *Call) load(p *Prepared) ([]driver.Function, error) {
	if loaded := p.functions.Load(); loaded != nil {
		return *loaded, nil
	}
	if c.Op.Tokens != nil && !c.Fixed && c.Device.CompilesAhead() && !defaultsToCuBLAS(p.Plan) {
		r := c.owned()
		if key, ok := r.AtAnyLength(); ok {
			c.Device.CompileAhead(key, r.AtOtherLengths())
		}
	}
	functions := make([]driver.Function, len(p.Steps))
	for i, step := range p.Steps {
		var err error
		if step.Gemm != nil {
			_, err = cublas.Get(c.Device)
		} else if step.Launch != nil {
			functions[i], err = c.Device.Kernel(step.Launch.Source)
		}
		if err != nil {
			return nil, err
		}
	}
	p.functions.Store(&functions)
	return functions, nil
}

func (c *Call) runOnHost(p *Prepared) (err error) {
	if p.work >= shortWork {
		defer func(start time.Time) { p.wasShort.Store(err == nil && time.Since(start) < shortTime) }(time.Now())
	}
	defer c.scope.End()
	defer fault.Recover(&err)
	for _, step := range p.Steps {
		if s := step.Staging; s != nil {
			err = c.stage(s)
		} else {
			err = step.Task(c.memory)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *Call) stage(s *plan.Staging) error {
	work := func(worker *device.StagingWorker, index int64) error {
		return c.runChunk(worker, s.Chunk(index), s.Bytes)
	}
	if s.Bytes > plan.ChunkBytes {
		return c.Device.StageAlone(s.Chunks, s.Bytes, c.scope.Check, work)
	}
	return c.Device.Stage(s.Chunks, s.Bytes, cpu.Workers(), c.scope.Check, work)
}

// runChunk takes one chunk to the GPU and back. Several workers run it at once, and only read c.
func (c *Call) runChunk(worker *device.StagingWorker, chunk plan.Chunk, workerBytes int64) (err error) {
	defer fault.Recover(&err)
	packed := func(t plan.Transfer) cpu.Array {
		return cpu.Array{Data: (worker.Host + driver.Address(t.At)).Pointer(), Layout: t.Packed.Storage()}
	}
	host := func(t plan.Transfer) cpu.Array { return c.memory.Array(t.Host.With(t.Host.Storage())) }
	for _, t := range chunk.In {
		cpu.Copy(packed(t), host(t))
	}
	if chunk.Inputs > 0 {
		if err := worker.Stream.Copy(worker.Device, worker.Host, chunk.Inputs); err != nil {
			return err
		}
	}
	if err := c.computeChunk(worker, chunk, workerBytes); err != nil {
		return err
	}
	results := driver.Address(chunk.Outputs)
	if err := worker.Stream.Copy(worker.Host+results, worker.Device+results, chunk.Bytes-chunk.Outputs); err != nil {
		return err
	}
	if err := worker.Stream.Synchronize(); err != nil {
		return err
	}
	for _, t := range chunk.Out {
		cpu.Copy(host(t), packed(t))
	}
	return nil
}

func (c *Call) computeChunk(worker *device.StagingWorker, chunk plan.Chunk, workerBytes int64) (err error) {
	inner := NewCall(c.Op, c.Device, worker.Stream)
	defer inner.Release()
	inner.Variant, inner.memory.Scope = c.Variant, &c.scope
	at := func(buffer int) ops.Pointer { return (worker.Device + driver.Address(chunk.Offsets[buffer])).Pointer() }
	for i, arg := range chunk.Request.Args {
		if arg.Kind == ops.Array {
			inner.AddArg(&arg, at(i))
		} else {
			inner.AddArg(&arg, c.memory.Buffers[i])
		}
	}
	for _, out := range chunk.Request.Out {
		inner.AddOut(&out, at(out.Buffer))
	}
	p, err := inner.Prepare()
	if err != nil {
		return err
	}
	scratchBytes, err := inner.ScratchBytes(p)
	if err != nil {
		return err
	}
	scratch := worker.Device + driver.Address(chunk.Bytes)
	if chunk.Bytes+scratchBytes > workerBytes { // the worker was sized without cuFFT's work area
		if scratch, err = c.Device.Allocate(scratchBytes, worker.Stream); err != nil {
			return err
		}
		defer func() { err = cmp.Or(err, c.Device.Free(scratch, worker.Stream)) }()
	}
	var last driver.Launch
	left, err := inner.Run(p, scratch.Pointer(), &last)
	if left {
		err = last.Run()
	}
	return err
}
