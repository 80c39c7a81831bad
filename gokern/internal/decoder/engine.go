package decoder

import (
	"cmp"
	"encoding/json"
	"slices"

	"gokern/gokern/internal/cpu"
	"gokern/gokern/internal/device"
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/decoding"
	"gokern/gokern/internal/program"
	"gokern/gokern/internal/tensor"
)

// Engine serves one job at a time, for one thread at a time. It keeps its programs for as long as the model and the setup
// stay the same. All memory on the device is the caller's.
type Engine struct {
	Scope cpu.Scope // of a step that runs on the host

	gpu      *device.GPU // nil for the CPU
	queue    queue
	text     string // of the model
	model    *model
	knobs    program.Knobs
	checked  *string // the variant with which the model has passed [Engine.check]
	scratch  int64   // the most bytes that any step has needed
	built    setup   // for which the programs are
	programs map[shape]*program.Program

	job *job
}

// mostPrograms bounds those that an engine keeps.
const mostPrograms = 128

// New returns an engine for a GPU, or with nil for the CPU.
func New(gpu *device.GPU) *Engine {
	return &Engine{gpu: gpu, queue: queue{gpu: gpu}, scratch: ops.ScratchAlignment, programs: map[shape]*program.Program{}}
}

// OnHost reports whether steps are run by the host, and so whether [Engine.Poll] may be long.
func (e *Engine) OnHost() bool { return e.gpu == nil || e.gpu.Simulated }

// Value is zero.
func (e *Engine) Value() int64 { return 0 }

// Release gives the engine up, with any job.
func (e *Engine) Release(device.Reference) {
	e.dropPrograms()
	e.queue.release()
}

func (e *Engine) dropPrograms() {
	for _, p := range e.programs {
		p.Release()
	}
	clear(e.programs)
}

// order is a job as Python asks for it. Zero is the default of each limit.
type order struct {
	Requests    []request
	Mode        mode
	Variant     string
	Seed        uint64
	KeepPages   bool  `json:"keep_pages"`
	CacheTokens int64 `json:"cache_tokens"`
	MaxBatch    int64 `json:"max_batch"`
	ChunkTokens int64 `json:"chunk_tokens"`
	StepsAhead  int   `json:"steps_ahead"`
}

// Wanted is an array that a job needs.
type Wanted struct {
	Type  int          `json:"type"`
	Shape tensor.Shape `json:"shape"`
}

// Begin takes a model and an order as JSON, and returns by name the arrays for [Engine.Bind].
func (e *Engine) Begin(modelText, orderText string, stream driver.Stream) (_ map[string]Wanted, err error) {
	if modelText != e.text {
		e.dropPrograms()
		m, err := readModel(modelText)
		if err != nil {
			return nil, err
		}
		e.model, e.text, e.checked = m, modelText, nil
	}
	var o order
	if err = json.Unmarshal([]byte(orderText), &o); err != nil {
		return nil, err
	}
	if e.knobs, err = program.ParseKnobs(o.Variant); err != nil {
		return nil, err
	}
	j := e.newJob(o, stream)
	if e.checked == nil || *e.checked != o.Variant {
		if err = e.check(j.setup); err != nil {
			return nil, err
		}
		e.checked = &o.Variant
		e.compileAhead()
	}
	e.job = j
	wanted := func(l tensor.Layout) Wanted { return Wanted{int(l.Type), l.Shape} }
	return map[string]Wanted{
		"cache": wanted(j.cacheLayout(e.model)), "scores": wanted(j.scoresLayout(e.model)),
		"workspace": {int(tensor.Uint8), tensor.Shape{int64(j.layOut(e.model, 0, j.largest).limit)}},
		"scratch":   {int(tensor.Uint8), tensor.Shape{e.scratch}},
	}, nil
}

// limits returns the most sequences and rows of a step. Its logits and activations then take a small part of the memory.
func (e *Engine) limits(o order) (batch, chunk int64) {
	switch {
	case e.OnHost():
		batch, chunk = 64, 512
	case e.gpu.MemoryBytes < 32<<30 || o.Mode == score:
		batch, chunk = 256, 2048
	default:
		batch, chunk = 1024, 8192
	}
	return cmp.Or(o.MaxBatch, batch), cmp.Or(o.ChunkTokens, chunk)
}

func (e *Engine) newJob(o order, stream driver.Stream) *job {
	j := &job{setup: setup{mode: o.Mode, variant: o.Variant, stream: stream, scoreRows: 1}}
	var prompts, longest int64
	var pages []int64
	for i, r := range o.Requests {
		s := &sequence{request: r, number: i, key: decoding.Mix(decoding.Mix(o.Seed, 0), uint64(i)), tokens: r.Prompt, length: int64(len(r.Prompt))}
		if j.sequences, s.ended = append(j.sequences, s), r.MaxNewTokens == 0; s.ended {
			continue
		}
		j.waiting, pages = append(j.waiting, s), append(pages, s.finalPages())
		prompts, longest = prompts+s.length, max(longest, s.finalLength()-1)
		if o.Mode == generate {
			j.penalized = j.penalized || r.RepetitionPenalty != 1
			j.mostStops = max(j.mostStops, int64(len(r.Stop))*ops.Bit(r.MinNewTokens > 0))
		}
	}
	batch, chunk := e.limits(o)
	if j.ahead = min(cmp.Or(o.StepsAhead, depth), depth); o.StepsAhead == 0 && e.OnHost() {
		j.ahead = 1
	}
	switch o.Mode {
	case stepwise:
		j.scoreRows = int64(len(o.Requests))
		batch = j.scoreRows
	case score:
		j.scoreRows = prompts
	case generate:
	}
	batch = max(min(batch, int64(len(pages))), 1)
	if slices.Sort(pages); !o.KeepPages {
		pages = pages[max(int64(len(pages))-batch, 0):]
	}
	for _, count := range pages {
		j.pages += count
	}
	j.pages = max(min(j.pages, cmp.Or(ops.CeilDiv(o.CacheTokens, pageSize), j.pages)), 1)
	j.freePages, j.freeSlots, j.budget = descending(j.pages), descending(batch), max(min(chunk, prompts), batch)
	j.draws, j.keepPages = o.Mode == generate, o.KeepPages
	j.largest = e.classOf(j.budget, batch, longest)
	j.largest.decodes = false
	return j
}

// classOf pads only on a GPU, where each class has kernels and a graph of its own.
func (e *Engine) classOf(rows, sequences, longest int64) shape {
	class := shape{rows, sequences, tableWidth(longest), rows == sequences}
	if e.gpu != nil {
		class.rows, class.sequences = padded(rows), padded(sequences)
	}
	return class
}

// Bind gives the job its arrays. It is called again whenever [Engine.Poll] asks for more scratch.
func (e *Engine) Bind(cache, workspace, scores, scratch driver.Address) error {
	j := e.job
	if j.pinned == 0 {
		j.stagingAt, j.stagingBytes = ops.RoundUp(j.outbox().Bytes(), ops.ScratchAlignment), int64(j.layOutInputs(e.model, 0, j.largest).end)
		if err := e.queue.open(j.stream, j.stagingAt+depth*j.stagingBytes); err != nil {
			return err
		}
	}
	if j.cache, j.workspace, j.scratch, j.pinned = cache, workspace, scratch, e.queue.address; j.mode != generate {
		j.scores = scores
	}
	if j.setup != e.built {
		e.dropPrograms()
		e.built = j.setup
	}
	return nil
}

func (e *Engine) programFor(class shape) (*program.Program, error) {
	p := e.programs[class]
	if p == nil {
		if p = e.build(e.built, class); p.Err != nil {
			return nil, p.Err
		}
		if len(e.programs) >= mostPrograms {
			e.dropPrograms()
		}
		e.programs[class] = p
	}
	return p, nil
}

// Close ends the job. Steps that are queued still run.
func (e *Engine) Close() error {
	j := e.job
	if e.job = nil; j == nil || j.pinned == 0 {
		return nil
	}
	return e.queue.close()
}
