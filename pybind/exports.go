// Command pybind is built with -buildmode=c-shared into gokern._core, a CPython extension on the limited
// API. The C files talk to Python, and this one to the library. None knows any particular operation.
package main

// #cgo CFLAGS: -DPy_LIMITED_API=0x030B0000 -fvisibility=hidden
// #include "call.h"
import "C"

import (
	"encoding/json"
	"math/bits"
	"runtime/cgo"
	"time"
	"unsafe"

	"gokern/gokern"
)

func main() {}

func text(t C.gk_text) string { return unsafe.String((*byte)(unsafe.Pointer(t.data)), t.size) }

func lengths(array *[C.GK_MAX_RANK]C.int64_t, rank C.int) []int64 {
	return (*[C.GK_MAX_RANK]int64)(unsafe.Pointer(array))[:rank:rank]
}

// borrow fills arg with references into v, and returns where its data is.
func borrow(arg *gokern.Arg, v *C.gk_value) unsafe.Pointer {
	*arg = gokern.Arg{Kind: gokern.Kind(v.kind)}
	arg.Type = gokern.DType(v.dtype)
	switch v.kind {
	case C.GK_ARRAY:
		arg.Shape, arg.Strides, arg.Swapped = lengths(&v.shape, v.rank), lengths(&v.strides, v.rank), v.swapped != 0
		return v.data
	case C.GK_TEXT:
		arg.Text = text(v.text)
	case C.GK_INT:
		arg.Int = int64(v.number)
	}
	return unsafe.Pointer(&v.number)
}

func begin(c *C.gk_call) (*gokern.Call, error) {
	call, err := gokern.NewCall(text(c.name), int(c.args), int(c.device), gokern.Stream(c.stream))
	if err != nil {
		return nil, err
	}
	call.Variant, call.OnHost, call.RowMajor = text(c.variant), c.on_host != 0, c.row_major != 0
	c.mutated = C.uint64_t(call.Op.Mutated())
	var arg gokern.Arg
	for i := range c.args + max(c.outs, 0) {
		v := &c.values[i]
		if data := borrow(&arg, v); i < c.args {
			call.AddArg(&arg, data)
		} else {
			call.AddOut(&arg.View, data)
		}
		if v.kind == C.GK_ARRAY {
			call.AddStream(gokern.Stream(v.stream))
		}
	}
	for rest := uint64(c.mutated); rest != 0; rest &= rest - 1 {
		if i := bits.TrailingZeros64(rest); c.values[i].kind == C.GK_ARRAY && c.values[i].read_only != 0 {
			err := gokern.ReadOnly(call, i)
			call.Release()
			return nil, err
		}
	}
	return call, nil
}

func textForC(s string) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(C.CString(s)))) }

func fail(c *C.gk_call, err error) C.int {
	c.answer, c.reply = C.int64_t(gokern.ErrorKind(err)), textForC(err.Error())
	return C.GK_FAILED
}

// guard is deferred by every export: a panic that left one would abort Python.
func guard(c *C.gk_call, status *C.int) {
	if value := recover(); value != nil {
		*status = fail(c, gokern.Panicked(value))
	}
}

func reply(c *C.gk_call, answer any, err error) C.int {
	if err != nil {
		return fail(c, err)
	}
	switch answer := answer.(type) {
	case nil:
		return C.GK_DONE
	case int64:
		c.answer = C.int64_t(answer)
		return C.GK_INTEGER
	}
	encoded, err := json.Marshal(answer)
	if err != nil {
		return fail(c, err)
	}
	c.reply = textForC(string(encoded))
	return C.GK_JSON
}

// gkExecute runs a call, or says what the caller must allocate before asking again.
//
//export gkExecute
func gkExecute(c *C.gk_call) (status C.int) {
	defer guard(c, &status)
	call, err := begin(c)
	if err != nil {
		return fail(c, err)
	}
	var running *gokern.Running // then owns the call
	defer func() {
		if running == nil {
			call.Release()
		}
	}()
	plan, err := call.Prepare()
	switch {
	case err != nil:
		return fail(c, err)
	case c.outs == C.GK_UNALLOCATED:
		for i, result := range plan.Results {
			v := &c.values[int(c.args)+i]
			v.dtype, v.rank = C.int(result.Type), C.int(result.Rank())
			copy(lengths(&v.shape, v.rank), result.Shape)
			copy(lengths(&v.strides, v.rank), result.Strides)
		}
		c.answer = C.int64_t(len(plan.Results))
		return C.GK_NEEDS_RESULTS
	case c.scratch == nil:
		bytes, err := call.ScratchBytes(plan)
		if err != nil {
			return fail(c, err)
		}
		if bytes > 0 {
			c.answer = C.int64_t(bytes)
			return C.GK_NEEDS_SCRATCH
		}
	}
	if call.MayBeLong(plan) {
		running = call.Start(plan, c.scratch)
		c.answer = C.int64_t(cgo.NewHandle(running))
		return gkResume(c)
	}
	left, err := call.Run(plan, c.scratch, launchOf(c))
	return finish(c, C.GK_DONE, left, err)
}

// signalInterval is the longest that Python's signal handlers wait for their turn.
const signalInterval = 50 * time.Millisecond

// gkResume waits a while for a call that is running. An interrupted one has no error of its own.
//
//export gkResume
func gkResume(c *C.gk_call) (status C.int) {
	defer guard(c, &status)
	handle := cgo.Handle(c.answer)
	running := handle.Value().(*gokern.Running)
	if c.interrupted != 0 {
		running.Interrupt()
	}
	ended, err := running.Wait(signalInterval)
	if !ended {
		return C.GK_RUNNING
	}
	handle.Delete()
	if c.interrupted != 0 {
		return C.GK_DONE
	}
	return reply(c, running.Answer, err)
}

//export gkAttach
func gkAttach() {}

func launchOf(c *C.gk_call) *gokern.Launch { return (*gokern.Launch)(unsafe.Pointer(&c.launch)) }

func finish(c *C.gk_call, status C.int, left bool, err error) C.int {
	if err != nil {
		return fail(c, err)
	}
	if left {
		c.left = 1
	}
	return status
}

//export gkLaunchFailed
func gkLaunchFailed(c *C.gk_call) (status C.int) {
	defer guard(c, &status)
	return fail(c, gokern.LaunchError(int(c.answer)))
}

//export gkExplain
func gkExplain(c *C.gk_call) (status C.int) {
	defer guard(c, &status)
	call, err := begin(c)
	if err != nil {
		return fail(c, err)
	}
	defer call.Release()
	explanation, err := gokern.Explain(call, c.compile != 0)
	return reply(c, explanation, err)
}

//export gkLaunch
func gkLaunch(c *C.gk_call) (status C.int) {
	defer guard(c, &status)
	kernel, err := gokern.Kernel(int64(c.kernel))
	if err != nil {
		return fail(c, err)
	}
	launch := kernel.Begin(gokern.Stream(c.stream), int(c.args), launchOf(c))
	var value gokern.Value
	for i := range c.args {
		v := &c.values[i]
		value.Data, value.Stream, value.ReadOnly = borrow(&value.Arg, v), gokern.Stream(v.stream), v.read_only != 0
		launch.Add(&value)
	}
	geometry := gokern.Geometry{Shared: int64(c.shared)}
	for i := range 3 {
		geometry.Grid[i], geometry.Block[i] = int64(c.grid[i]), int64(c.block[i])
	}
	if kernel.Simulated() {
		running, err := gokern.Simulate(launch, geometry, text(c.variant))
		if err != nil {
			return fail(c, err)
		}
		c.answer = C.int64_t(cgo.NewHandle(running))
		return gkResume(c)
	}
	written, left, err := launch.Run(&geometry)
	c.answer = C.int64_t(written)
	return finish(c, C.GK_INTEGER, left, err)
}

//export gkAsk
func gkAsk(c *C.gk_call) (status C.int) {
	defer guard(c, &status)
	args := make([]gokern.Arg, c.args)
	for i := range args {
		borrow(&args[i], &c.values[i])
	}
	answer, err := gokern.Ask(text(c.name), args)
	if running, ok := answer.(*gokern.Running); ok {
		c.answer = C.int64_t(cgo.NewHandle(running))
		return gkResume(c)
	}
	return reply(c, answer, err)
}
