-- Claims on tasks. A study's hash has "queued SERVER" for a task that is free, or its worker's name.

-- A Redis that comes back from a snapshot, or a replica that takes over, may call a finished task
-- free. Either has another id, so a task can be claimed only on the server that it was issued on.
local function queued_here()
  local info = redis.pcall("INFO", "server")
  return "queued " .. (type(info) == "string" and string.match(info, "run_id:(%x+)") or "")
end

-- Returns nothing if `worker` may call under `task`, or else the limiter's verdict.
local function check_claim(tasks, task, run, worker)
  local claim, admitted = unpack(redis.call("HMGET", tasks, task, "admitted:" .. run))
  if claim == worker then return end
  if claim ~= queued_here() then return "withdrawn 0" end
  -- The run has to know of every worker that could hold one of its tasks.
  if not string.find(admitted or "", " " .. worker .. " ", 1, true) then return "workers 0.1" end
end

