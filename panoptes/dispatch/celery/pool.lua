-- A pool's buckets for a whole fleet, and the claim on a task, in one atomic step.
-- This follows pool.py, which gives the reasons. The only clock is Redis's own.
-- KEYS: the pool, its slots, the study's tasks. ARGV[1]: a JSON array, unpacked below.

local SHARE, BURST_S, REFUND_S, FIRST_PACE, LEAST_PACE, SLOT_POLL_S = 0.99, 0.1, 1, 8, 0.5, 0.01
local CUT, LEAST_ACCEPTED, MEMORY_S, MEMORY_CALLS, LONGEST_STEP_S = 0.92, 0.7, 2, 10, 0.3
local RISEN = 1.25
local BINDS = { "requests", "tokens", "tokens", "tokens" }
local IDLE_S = 600

local verb, holder, stated, a, b, c, d = unpack(cjson.decode(ARGV[1]))
local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6
local saved = redis.call("GET", KEYS[1])
local pool = saved and cmsgpack.unpack(saved) or {
  levels = { 0, 0, 0, 0 }, learnt = { 0, 0, 0, 0 }, learnt_at = 0, at = now, resume_at = now,
  pace = FIRST_PACE, next_at = now, cut = false, calm_s = 0, called_at = now,
  sent = 0, accepted = 0, span_s = 0,
}

local function save()
  redis.call("SET", KEYS[1], cmsgpack.pack(pool), "EX", IDLE_S)
end

-- The clock has been set back, so every time that the pool remembers goes back with it.
if now < pool.at then
  local step = pool.at - now
  for _, name in ipairs({ "at", "learnt_at", "resume_at", "next_at", "called_at" }) do
    pool[name] = pool[name] - step
  end
  for _, slot in ipairs(redis.call("ZRANGEBYSCORE", KEYS[2], now + step, "+inf")) do
    redis.call("ZINCRBY", KEYS[2], -step, slot)
  end
  save()
end

local levels, rates, limited = pool.levels, {}, false
for i = 1, 4 do
  local given, learnt = stated[i], pool.learnt[i]
  local limit = (given > 0 and learnt > 0) and math.min(given, learnt) or given + learnt
  rates[i] = limit * SHARE / 60
  limited = limited or limit > 0
  levels[i] = math.max(levels[i], math.min(levels[i] + rates[i] * (now - pool.at), rates[i] * BURST_S))
end
pool.at = now

local function called()
  local gap = math.min(now - pool.called_at, 1 + 1 / pool.pace)
  local kept = math.max(math.exp(-gap / MEMORY_S), 1 - 1 / MEMORY_CALLS)
  pool.accepted, pool.span_s = pool.accepted * kept + 1, pool.span_s * kept + gap
  pool.sent, pool.called_at = pool.sent * kept + 1, now
  pool.next_at = math.max(pool.next_at, now - BURST_S) + 1 / pool.pace
  local step = math.min(1 / pool.pace, LONGEST_STEP_S)
  pool.calm_s = pool.calm_s + step
  local growth = pool.pace > RISEN * (pool.last_limit or 0) and 1 or 0.01 + 0.003 * pool.calm_s ^ 2
  pool.pace = pool.pace + (pool.cut and math.min(2, pool.pace * growth * step) or 2)
end

local function take(charge, concurrency, claimant, lease_s)
  local refusal = check_claim(KEYS[3], holder, claimant[1], claimant[2])
  if refusal then return refusal end
  if now < pool.resume_at then return "requests " .. (pool.resume_at - now) end
  local wait, binds = 0, "requests"
  if pool.cut or not limited then wait = pool.next_at - now end
  for i = 1, 4 do
    if rates[i] > 0 and -levels[i] / rates[i] > wait then wait, binds = -levels[i] / rates[i], BINDS[i] end
  end
  if wait > 0 then return binds .. " " .. wait end
  if concurrency > 0 then
    redis.call("ZREMRANGEBYSCORE", KEYS[2], 0, now)
    if redis.call("ZCARD", KEYS[2]) >= concurrency and not redis.call("ZSCORE", KEYS[2], holder) then
      return "concurrency " .. SLOT_POLL_S
    end
    redis.call("ZADD", KEYS[2], now + lease_s, holder)
  end
  for i = 1, 4 do
    if rates[i] > 0 then levels[i] = levels[i] - charge[i] end
  end
  called()
  save()
  redis.call("HSET", KEYS[3], holder, claimant[2])
  return ""
end

local function refused(pause_s)
  pool.accepted = math.max(pool.accepted - 1, LEAST_ACCEPTED * pool.sent)
  if (pool.calm_s >= LONGEST_STEP_S or not pool.cut) and now - pool.learnt_at > 2 then
    local accepted = pool.accepted / math.max(pool.span_s, 0.1)
    pool.pace = math.max(LEAST_PACE, CUT * math.min(pool.pace, accepted))
    pool.cut, pool.calm_s, pool.last_limit = true, 0, pool.pace / CUT
  end
  pool.resume_at = math.max(pool.resume_at, now + pause_s)
end

local function settle(correction, learnt, pause_s)
  redis.call("ZREM", KEYS[2], holder)
  for i = 1, 4 do
    levels[i] = rates[i] > 0 and math.min(levels[i] - correction[i], rates[i] * REFUND_S) or 0
    if learnt[i] > 0 and learnt[i] ~= pool.learnt[i] then pool.learnt[i], pool.learnt_at = learnt[i], now end
  end
  if pause_s > 0 then refused(pause_s) end
  save()
  return ""
end

if verb == "take" then return take(a, b, c, d) end
return settle(a, b, c)
